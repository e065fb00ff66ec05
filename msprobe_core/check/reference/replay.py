"""Make a recorded call again on the device under test. The result is a new record, judged like any other."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from msgspec import structs

from msprobe_core.check.calls.arguments import decode, is_cast, result_entries
from msprobe_core.check.calls.cases import UNKNOWN_OP, Excuse, RecordedCall, Unjudgeable, dtype_of
from msprobe_core.check.calls.generated_inputs import generate, inputs_for
from msprobe_core.check.calls.gradients import read_pass
from msprobe_core.check.calls.serialisation import Packed
from msprobe_core.check.criteria import randomness
from msprobe_core.check.reference.lookup import cast_function
from msprobe_core.check.reference.operators import Operators, OperatorTrial, Results
from msprobe_core.dump.records import Plain, Record, Tensor, map_values
from msprobe_core.numerics.dtypes import Array


def replay(case: RecordedCall, operators: Operators, store: Path) -> RecordedCall:
    """The call as the device makes it now, with its tensors in the new file `store`."""
    op, defaults = case.bare_op, case.forward.defaults
    func = cast_function(operators) if is_cast(case) else operators.find(case.prefix, op, defaults)
    if func is None:
        raise Unjudgeable(f"{UNKNOWN_OP}: the device under test does not have it ({case.prefix}.{op})")
    case = replace(case, forward=randomness.without_inner_dropout(case))
    arguments = decode(case)
    trial = OperatorTrial(func, arguments, inputs_for(case, arguments))
    incoming: dict[int, Array] = {}
    first = case.backward[0] if case.backward else Record()
    if "out" not in arguments.kwargs and None not in (first.input, first.output):
        recorded = read_pass(case, first, arguments)

        def seed(index: int, shape: tuple[int, ...], dtype: str) -> Array | None:
            if (entry := recorded.incoming.get(index)) is None:
                return None
            is_saved = entry.data_name and entry.shape == shape
            values = (
                case.load(entry) if is_saved else generate(structs.replace(entry, shape=shape), 1000 + index, case.seed)
            )
            incoming[index] = values.astype(dtype, copy=False)
            return incoming[index]

        trial.wanted, trial.incoming = recorded.wanted, seed
    dtype = next((dtype_of(entry) for _, entry in result_entries(case)[:1] if isinstance(entry, Tensor)), "")
    results = trial.run_as_recorded(operators, dtype if "float" in dtype else None)
    return _record(case, trial, incoming, results, store)


def _record(
    case: RecordedCall, trial: OperatorTrial, incoming: dict[int, Array], results: Results, store: Path
) -> RecordedCall:
    arrays: dict[str, Array] = {}

    def entry(name: str, array: Array | None) -> Tensor | None:
        if array is None:
            return None
        arrays[name] = np.asarray(array)
        return Tensor("Tensor", array.dtype.name, array.shape, data_name=name)

    def saved(path: str, item: Tensor | Plain) -> Tensor | Plain:
        if isinstance(item, Tensor) and (made := entry(path, trial.inputs.get(path))):
            return structs.replace(item, dtype=made.dtype, shape=made.shape, data_name=path)
        return item

    args = map_values(case.forward.input_args, saved, "input")
    kwargs = map_values(case.forward.input_kwargs, saved, "kwargs")
    outputs = tuple(entry(f"output.{index}", array) for index, array in enumerate(results.outputs))
    forward = structs.replace(case.forward, input_args=args, input_kwargs=kwargs, output=outputs)
    produced = [path for path in trial.wanted if path in results.gradients]
    backward = Record(
        input=tuple(entry(f"incoming.{index}", array) for index, array in incoming.items()),
        output=tuple(entry(f"gradient.{path}", results.gradients[path]) for path in produced),
        gradient_of={"input": [f"output.{index}" for index in incoming], "output": [*produced]},
    )
    if not any(outputs):
        raise Unjudgeable(Excuse.NO_TENSOR.value)
    Packed(None, arrays).write(store)
    return replace(case, forward=forward, backward=[backward] if produced else [], stores=[str(store)])
