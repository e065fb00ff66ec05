"""A histogram and a heat map of the difference between two tensors."""

import msgspec
import numpy as np

from msprobe_core.numerics.dtypes import Array

_BINS = 41  # odd, so that no difference at all has a bar of its own
_MOST_ROWS, _MOST_COLUMNS = 32, 64
_MOST_ELEMENTS = 1 << 22  # of a larger tensor, evenly spaced rows stand for the rest
_LARGEST_DRAWN = 1 << 25  # rows from all over a mapped file bring all of it into memory


class Picture(msgspec.Struct):
    """Of target minus golden, seen as a matrix whose columns are the last axis."""

    shape: list[int]
    largest: float
    """The largest finite difference: the histogram reaches this far on both sides of zero."""
    counts: list[int]
    cells: list[list[float]]
    """The largest difference in each block, as a share of `largest`; -1 where only one run has NaN or Inf."""
    rows: int
    columns: int
    sampled: bool


def picture(target: Array, golden: Array, scale: float = 1.0) -> Picture | None:
    """None for tensors that cannot be subtracted, are equal or are huge. `scale` divides the target."""
    if np.squeeze(target).shape != np.squeeze(golden).shape or not target.size:
        return None
    if target.size > _LARGEST_DRAWN or max(target.shape, default=1) > _MOST_ELEMENTS:
        return None
    columns = (np.squeeze(target).shape or (1,))[-1]
    rows = target.size // columns
    stride = min(rows, -(-target.size // _MOST_ELEMENTS))
    ours, theirs = (_real(one.reshape(rows, columns)[::stride]) for one in (target, golden))
    with np.errstate(all="ignore"):
        difference = ours / scale - theirs
    finite = np.isfinite(difference)
    broken = ~finite & (ours != theirs) & ~(np.isnan(ours) & np.isnan(theirs))
    sizes = np.where(finite, np.abs(difference), 0.0)
    largest = float(sizes.max())
    if not largest and not broken.any():
        return None
    counts, _ = np.histogram(difference[finite] / (largest or 1.0), _BINS, (-1.0, 1.0))
    cells = np.where(_blocks(broken), -1.0, _blocks(sizes) / (largest or 1.0))
    return Picture(list(target.shape), largest, counts.tolist(), cells.round(2).tolist(), rows, columns, stride > 1)


def _real(values: Array) -> Array:
    return (np.abs(values) if values.dtype.kind == "c" else values).astype(np.float64)


def _blocks(values: Array) -> Array:
    for axis, most in enumerate((_MOST_ROWS, _MOST_COLUMNS)):
        size = values.shape[axis]
        values = np.maximum.reduceat(values, np.arange(min(size, most)) * size // min(size, most), axis)
    return values
