"""The handler `fix`: make an unstable call in float32 or on the CPU, with its gradients flowing as before."""

from typing import Any

import numpy as np

from msprobe_core.check.calls.arguments import TensorSlot
from msprobe_core.check.perturbation.changes import is_half
from msprobe_core.check.perturbation.rerun import PerturbedCall
from msprobe_core.check.reference.operators import Operators
from msprobe_core.record.values.nested import flatten


def repaired(probe: PerturbedCall, tensors: dict[str, Any], dtypes: list[str | None], host: Operators | None) -> Any:
    """The call's result, made on `host` if that is given, else in float32. `dtypes` are its usual results'."""
    operators, trial = probe.operators, probe.trial

    def substitute(tensor: Any) -> Any:
        dtype = operators.dtype_of(tensor)
        if host is not None:
            return host.convert(tensor, dtype)
        return operators.convert(tensor, "float32", tensor) if is_half(dtype) else tensor

    substitutes = {path: substitute(tensor) for path, tensor in tensors.items()}
    args, kwargs = trial.arguments.fill(
        lambda value: substitutes[value.path] if isinstance(value, TensorSlot) else value
    )
    with operators.without_autocast():
        result = trial.func(*args, **kwargs)
    originals = {id(stand_in): tensors[path] for path, stand_in in substitutes.items()}
    for path, stand_in in substitutes.items():
        values = operators.array(stand_in)
        if stand_in is not tensors[path] and not _same(values, trial.inputs[path]):  # the op wrote to this argument
            operators.assign(
                tensors[path], operators.convert(stand_in, operators.dtype_of(tensors[path]), tensors[path])
            )

    def restore(part: Any, dtype: str | None) -> Any:
        if id(part) in originals:
            return originals[id(part)]
        values = operators.array(part)
        if values is None or dtype is None or "float" not in values.dtype.name:
            return part if values is None else operators.convert(part, values.dtype.name)
        with np.errstate(over="ignore"):
            fits = np.array_equal(np.isfinite(values), np.isfinite(values.astype(dtype)))
        return operators.convert(part, dtype if fits else values.dtype.name)  # narrowing would bring the overflow back

    parts = [restore(part, dtype) for part, dtype in zip(flatten(result), dtypes)]
    return type(result)(parts) if isinstance(result, tuple | list) else parts[0]


def _same(now: Any, before: Any) -> bool:
    return np.array_equal(now.astype(np.float64), before.astype(np.float64), equal_nan=True)
