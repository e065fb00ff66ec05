"""Lay a golden array out like this run's, and tell how far apart the two are."""

import math
import sys

import numpy as np

from msprobe_core.numerics.axes import fitting_orders
from msprobe_core.numerics.dtypes import Array
from msprobe_core.numerics.masks import FILL
from msprobe_core.numerics.pairwise import pair_sums


def relative_error(values: Array, golden: Array) -> float:
    """‖values - golden‖ over the larger norm; 1 if NaN or Inf is in only one of them."""
    return error_and_rms(values, golden)[0]


def error_and_rms(values: Array, golden: Array) -> tuple[float, tuple[float, float]]:
    """`relative_error`, and the root mean square of each array's finite elements."""
    sums = pair_sums(values, golden)
    error = math.sqrt(sums.dd / (max(sums.aa, sums.bb) or 1.0))
    ours, theirs = (math.sqrt(min(total, sys.float_info.max) / max(values.size, 1)) for total in (sums.aa, sums.bb))
    return 1.0 if sums.mismatched or not math.isfinite(error) else error, (ours, theirs)


def arranged(golden: Array, axes: tuple[int, ...], shape: tuple[int, ...]) -> Array:
    return (golden.transpose(axes) if axes else golden).reshape(shape)


def same_axes(shape: tuple[int, ...], other: tuple[int, ...]) -> bool:
    return [size for size in shape if size != 1] == [size for size in other if size != 1]


def best_layout(values: Array, golden: Array) -> tuple[float, tuple[int, ...]]:
    """The error and the order of the golden axes that fit best. Equal shapes are taken to mean equal layouts."""
    orders: list[tuple[int, ...]] = [()]
    if not same_axes(values.shape, golden.shape):
        orders += fitting_orders(golden.shape, values.shape)
    return min((relative_error(values, arranged(golden, axes, values.shape)), axes) for axes in orders)


def pattern(values: Array) -> Array:
    """What a mask or an array of indices says, whatever the fill value; and where an array has overflowed."""
    if values.dtype.kind in "biu":
        return values
    return np.asarray(~np.isfinite(values) | (values.real.astype(np.float32) <= FILL))
