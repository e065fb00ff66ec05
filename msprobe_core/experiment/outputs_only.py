"""A plain function, or a model whose modules cannot be seen, is judged by what it returns."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from msprobe_core.compare.verdict import Cause, Verdict
from msprobe_core.dump.records import Call, Dump
from msprobe_core.experiment.inputs import Inputs
from msprobe_core.experiment.results.checks import Check
from msprobe_core.experiment.runner import ModuleOutput, Runner
from msprobe_core.numerics.dtypes import Array
from msprobe_core.record.backend import HookManager
from msprobe_core.record.building.builder import DumpBuilder

_FUNCTION = "PlainFunction"
_OF_THE_INSIDE = ("few_pairs", "nothing_compared")  # reasons of doubts


class FunctionRunner(Runner):
    """It calls the function once, on copies of the tensors that the user gave."""

    can_replace = False

    def __init__(self, function: Callable[..., Any], inputs: Inputs, backends: Sequence[HookManager]) -> None:
        self._function, self._inputs, self._backends = function, inputs, backends

    def run(self, inputs: Any, replacements: Mapping[ModuleOutput, Array], dump: DumpBuilder) -> Any:
        copies = {key: self._copy(given.original, given.values) for key, given in self._inputs.tensors.items()}
        args, kwargs = self._inputs.filled(copies)
        returned = Inputs((self._function(*args, **kwargs),), self._backends)
        arrays = {key: tensor.values for key, tensor in returned.tensors.items()}
        dump.add_call("", _FUNCTION, [given.values for given in self._inputs.tensors.values()], [*arrays.values()])
        return returned.filled(arrays)[0][0]

    def _copy(self, original: Any, values: Array) -> Any:
        for hooks in self._backends:
            if isinstance(original, hooks.tensors.type) and hooks.experiments is not None:
                return hooks.experiments.tensor(values, original)
        return values.copy()


def output_cause(dump: Dump, difference: str) -> Cause:
    call = [call for call in dump.calls if call.kind == "module" and call.parent is None][-1:]
    return Cause(
        phase="forward",
        module="",
        record=call[0].name if call else "",
        golden_record=None,
        source=call[0].source if call else "",
        input_error=0.0,
        output_error=1.0,
        method="tensors",
        message=difference,
        rule="returned_value",
        confirmed=True,
    )


def _is_inner_module(call: Call) -> bool:
    """The guards of an exported graph are a module too, which returns nothing."""
    return call.kind == "module" and bool(call.module and call.tensors("output"))


def judge_by_outputs(dumps: Sequence[Dump], checks: list[Check], verdict: Verdict) -> list[str]:
    """If only one model shows modules, withdraw the doubts about their pairing. Returns the note that says so."""
    has_modules = [any(map(_is_inner_module, dump.calls)) for dump in dumps]
    has_function = any(call.op == _FUNCTION and not call.module for dump in dumps for call in dump.calls)
    is_hidden = has_modules[0] != has_modules[1] or has_function
    if not is_hidden or all(check.kind == "gradients" for check in checks):
        return []
    verdict.doubts = [doubt for doubt in verdict.doubts if doubt.reason not in _OF_THE_INSIDE]
    compared = "the outputs and the gradients" if any(check.kind == "gradients" for check in checks) else "the outputs"
    role = "golden model" if has_modules[0] else "target"
    return [f"no module can be seen inside the {role}, so only {compared} were compared, and nothing else"]
