"""The summary of a tensor from the sums that an accelerator makes of each of its pieces."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from msprobe_core.numerics import fingerprint
from msprobe_core.numerics.dtypes import Array
from msprobe_core.numerics.masks import has_finite_fills
from msprobe_core.numerics.row_format import RowSums
from msprobe_core.numerics.summary import Summary


class PieceSums(NamedTuple):
    """Of the finite elements of one of `row_format.pieces`, in float64."""

    start: int
    high: float
    low: float
    nonfinite: tuple[int, int, int]
    """How many are NaN, +inf and -inf."""
    columns: Array
    """The columns of the fingerprint's rows, added up with each of the four row signs and then without signs."""
    norms: Array
    """Those of the sketch's rows."""
    linear: Array | None
    """For a sketch, the products of its rows with `linear_weights`."""


def combine(pieces: Sequence[PieceSums], size: int, width: int) -> Summary:
    """With a sketch of rows of `width`, if the pieces allow one. A single pass cannot leave finite fills out of it."""
    nan, posinf, neginf = map(sum, zip(*(piece.nonfinite for piece in pieces)))
    count = size - nan - posinf - neginf
    if not count:
        return Summary(0.0, 0.0, 0.0, 0.0, nan, posinf, neginf, bytes(64))
    high, low = max(piece.high for piece in pieces), min(piece.low for piece in pieces)
    norm = float(np.hypot.reduce(np.concatenate([piece.norms for piece in pieces])))
    columns = np.sum([piece.columns for piece in pieces], axis=0)
    packed = fingerprint.pack(columns[:4] @ fingerprint.column_signs(columns.shape[1]).T, norm)
    sketch = None if has_finite_fills(high, low) else _sketch(pieces, size, width)
    return Summary(high, low, float(columns[4].sum()) / count, norm, nan, posinf, neginf, packed, sketch=sketch)


def _sketch(pieces: Sequence[PieceSums], size: int, width: int) -> bytes | None:
    sums = RowSums(size, width)
    for piece in pieces:
        if piece.linear is None:
            return None
        with np.errstate(invalid="ignore"):  # a sum that overflowed on the device
            sums.add(piece.start, piece.norms, piece.linear)
    return sums.stored()
