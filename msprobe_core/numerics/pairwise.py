"""What one pass over two tensors tells of their difference, in bounded memory."""

from typing import NamedTuple

import numpy as np

from msprobe_core.numerics.dtypes import Array

_CHUNK = 1 << 18


class PairSums(NamedTuple):
    """Sums over the positions where both the target `a` and the golden `b` are finite."""

    aa: float
    bb: float
    ab: float
    dd: float
    """The sum of (a - b)²."""
    mismatched: int
    """Positions where the two are not both finite, and not the same NaN or infinity."""


def pair_sums(a: Array, b: Array) -> PairSums:
    """Compare two arrays of one size, element by element in row-major order."""
    if "c" in (a.dtype.kind, b.dtype.kind):
        a, b = (np.stack([array.real, array.imag], axis=-1) for array in (a, b))
    flat_a, flat_b = (array.reshape(-1) if array.flags.c_contiguous else array.flat for array in (a, b))
    sums, mismatched = np.zeros(4), 0
    for start in range(0, a.size, _CHUNK):
        x, y = (flat[start : start + _CHUNK].astype(np.float64) for flat in (flat_a, flat_b))
        finite = np.isfinite(x) & np.isfinite(y)
        if not finite.all():
            mismatched += int((~finite & (x != y) & ~(np.isnan(x) & np.isnan(y))).sum())
            x, y = x[finite], y[finite]
        with np.errstate(over="ignore"):
            sums += (x @ x, y @ y, x @ y, (x - y) @ (x - y))
    aa, bb, ab, dd = map(float, sums)
    return PairSums(aa, bb, ab, dd, mismatched)
