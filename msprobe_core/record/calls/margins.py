"""How narrowly an op such as `argmax` or `topk` made its choices: the evidence for a near tie."""

import math
from typing import Any

import numpy as np

from msprobe_core.numerics.dtypes import Array
from msprobe_core.ops.choices import choice_of
from msprobe_core.record.backend import Api, Args, HookManager, Kwargs

_MOST_MARGINS = 16
_MOST_SCORES = 1 << 24  # the logits of some hundred tokens; ordering them takes about 0.2 s


def margins_of(hooks: HookManager, api: Api, args: Args, kwargs: Kwargs) -> list[float] | None:
    """None if the call chooses nothing, or its scores are too many, not all numbers, or on an accelerator."""
    if (choice := choice_of(api.name)) is None:
        return None
    operands = [*args, *kwargs.values()]
    scores = next((value for value in operands if isinstance(value, hooks.tensors.type)), None)
    if scores is None or not hooks.is_on_host(scores):
        return None
    given: dict[str, Any] = {**api.defaults, **dict(zip(choice.arguments, args[1:])), **kwargs}
    axis = given.get("dim", given.get("axis"))
    if axis is None and choice.needs_axis:
        return None
    axis = choice.axis if axis is None else axis
    count = given.get("k", 1)
    if not isinstance(axis, int | None) or not isinstance(count, int | np.integer):
        return None
    array = hooks.tensors.to_numpy(scores)
    if array is None or not 0 < array.size <= _MOST_SCORES or array.dtype.kind == "c":
        return None
    if axis is None or not array.ndim:
        array, axis = array.reshape(-1), 0
    if not -array.ndim <= axis < array.ndim:  # the op itself raises
        return None
    rows = np.moveaxis(array, axis, -1).astype(np.float64 if array.itemsize > 4 else np.float32)
    if choice.largest and given.get("largest", True):
        np.negative(rows, out=rows)
    length = rows.shape[-1]
    return _smallest_gaps(rows.reshape(-1, length), choice.deciding(length, int(count)))


def _smallest_gaps(rows: Array, deciding: range) -> list[float] | None:
    """`deciding` holds the ranks, from the smallest score up, of the scores whose order decides the result."""
    first, last = max(deciding.start, 0), min(deciding.stop, rows.shape[1]) - 1
    if np.isnan(rows).any():
        return None
    if last <= first:
        return []
    if last < rows.shape[1] - 1:
        rows.partition(last)
    ordered = np.sort(rows[:, : last + 1])[:, first:].astype(np.float64)
    with np.errstate(invalid="ignore", over="ignore"):
        gaps = np.where(ordered[:, 1:] == ordered[:, :-1], 0.0, np.diff(ordered)).min(axis=1)
    return [gap for gap in np.sort(gaps)[:_MOST_MARGINS].tolist() if gap < math.inf]
