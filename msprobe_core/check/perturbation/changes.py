"""The small changes that are made to inputs, and the measure of what they do to results."""

import math
from typing import NamedTuple

import ml_dtypes
import numpy as np

from msprobe_core.numerics.dtypes import Array, roundoff

_STEPS = {"bfloat16": 1e-4, "float16": 1e-6, "float32": 1e-8, "float64": 1e-16}
_LIMITS = {"float16": 1.002, "bfloat16": 1.004}
_USUAL_LIMIT = 1.0002
_GRADIENT_FLOOR = 1e-3


def is_perturbable(array: Array) -> bool:
    return array.dtype.name in _STEPS and array.size > 0


def is_half(dtype: str) -> bool:
    return dtype in _LIMITS


def usual_limit(dtype: str) -> float:
    """The largest ratio of two results that counts as stable."""
    return _LIMITS.get(dtype, _USUAL_LIMIT)


def add_noise(array: Array) -> Array:
    step = _STEPS[array.dtype.name]
    wide = array.astype(np.float64)
    return np.where(np.abs(wide) > math.sqrt(step), wide + step, wide).astype(array.dtype)


def bit_noise(array: Array) -> Array:
    normal = np.isfinite(array) & (np.abs(array) > ml_dtypes.finfo(array.dtype).smallest_normal)
    bits = array.view(f"u{array.itemsize}")
    return np.asarray(bits ^ normal.astype(bits.dtype)).view(array.dtype)


def change_value(array: Array) -> Array:
    swapped = array.flatten()
    swapped[[0, -1]] = swapped[[-1, 0]]
    return swapped.reshape(array.shape)


CHANGES = {"add_noise": add_noise, "bit_noise": bit_noise, "change_value": change_value}
"""The modes that change the first float argument. The others change how the op is run."""


class Change(NamedTuple):
    """How one result differs between two runs."""

    ratio: float
    """The largest ratio of an element's sizes, either way; infinite if a sign flips or only one is finite."""
    flipped: bool
    relative: float
    """The norm of the difference over the norm of the result."""


def compare(before: Array, after: Array, is_gradient: bool = False, floored: bool = True) -> Change:
    """Elements below a floor count as that floor, since a ratio of two tiny values says nothing."""
    floor = _GRADIENT_FLOOR if is_gradient else math.sqrt(_STEPS[before.dtype.name])
    floor = floor if floored else float(np.finfo(np.float64).tiny)
    with np.errstate(all="ignore"):
        old, new = before.astype(np.float64).reshape(-1), after.astype(np.float64).reshape(-1)
        finite = np.isfinite(old) & np.isfinite(new)
        if not np.array_equal(old[~finite], new[~finite], equal_nan=True):
            return Change(math.inf, False, math.inf)
        old, new = old[finite], new[finite]
        sizes = np.maximum(np.abs(old), floor), np.maximum(np.abs(new), floor)
        flipped = bool(((np.sign(old) != np.sign(new)) & (np.minimum(*sizes) > floor)).any())
        ratio = float((np.maximum(*sizes) / np.minimum(*sizes)).max(initial=1.0))
        size = max(float(np.linalg.norm(old)), float(np.linalg.norm(new)))
        return Change(math.inf if flipped else ratio, flipped, float(np.linalg.norm(new - old)) / size if size else 0.0)


def amplification(change: Change, dtype: str, input_change: float) -> float:
    """How many times larger the result's change is than the input's, or than one rounding."""
    return change.relative / max(input_change, roundoff(dtype))
