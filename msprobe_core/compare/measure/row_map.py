"""The error of every row of one tensor, and which rows depart. A reason and its picture both count those."""

import math

import numpy as np

from msprobe_core.compare.measure.rows import Padding
from msprobe_core.dump.records import Dump, Leaf
from msprobe_core.numerics.dtypes import Array, roundoff
from msprobe_core.numerics.row_sketch import RESOLUTION

ABSENT = -1.0
"""In place of the error of a row that is left out."""
FEW_STAND_OUT = 10.0
"""Where the worst row is this many times as far off as a typical one, the difference lies in a few rows."""
_STANDS_OUT = 4.0  # times the noise; the estimate for one row scatters by about half of that


def errors_by_row(
    target: Dump, leaf: Leaf, golden: Dump, other: Leaf, scale: float, padding_differs: bool
) -> Array | None:
    """In the shape of the leading axes. None unless both tensors have sketches of the same rows."""
    leaf, other = target.with_sketch(leaf), golden.with_sketch(other)
    ours, theirs = target.sketch(leaf), golden.sketch(other)
    if ours is None or theirs is None or (ours.rows, ours.width) != (theirs.rows, theirs.width) or ours.rows < 2:
        return None
    if leaf.tensor.row_sizes is not None or other.tensor.row_sizes is not None:
        ours, theirs = ours.without_waves(), theirs.without_waves()
    ours, theirs = ours * (1 / scale), theirs.reshape(*ours.shape)
    sizes = np.maximum(ours.norms, theirs.norms)
    # A row that is small by chance is held against the typical one.
    errors: Array = ours.distances(theirs) / np.maximum(sizes, np.median(sizes) or sizes.mean() or 1.0)
    valid = Padding(target).of(leaf) if padding_differs else None
    if valid is not None and valid.size == errors.size:
        errors = np.where(valid.reshape(errors.shape), errors, ABSENT)
    return errors if 0 < errors.max() < math.inf else None


def departure_threshold(errors: Array, inherited: float, *leaves: Leaf) -> float:
    """A row departs if, on a log scale, it is nearer to the worst one than to the noise. Inf if none stands out."""
    worst = float(errors.max())
    noise = max(inherited, RESOLUTION, *(roundoff(leaf.dtype) for leaf in leaves))
    if worst > FEW_STAND_OUT * max(np.median(errors[errors >= 0]), RESOLUTION):
        noise = min(noise, worst / FEW_STAND_OUT)
    return math.sqrt(noise * worst) if worst > _STANDS_OUT * noise else math.inf
