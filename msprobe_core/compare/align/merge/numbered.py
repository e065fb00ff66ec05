"""Compare a model's integer results, such as the tokens that it predicts, where the dumps hold only their numbers."""

import math
from dataclasses import replace
from itertools import product

import numpy as np

from msprobe_core.compare.align.merge.assembly import Assembly, Pair, Share
from msprobe_core.numerics.dtypes import Array
from msprobe_core.numerics.numbering import unequal_numbers
from msprobe_core.numerics.row_sketch import RowSketch


def compare_numbered(pair: Pair) -> Pair | None:
    """A pair that stands for them: ones in the golden run, and a two wherever the target must differ.

    Numbers show only which elements are equal, so the sums are held to each other too. None unless those are of
    the same tokens.
    """
    sides = pair.target, pair.golden
    shares = [(side, share) for side in sides for version in side.versions for share in version]
    if any(share.column or not side.takes_all(share) or share.piece.numbers() is None for side, share in shares):
        return None
    unequal = np.zeros((pair.target.rows, pair.target.width), bool)
    for ours, theirs in product(pair.target.versions, pair.golden.versions):
        for share, other in product(ours, theirs):
            rows, here, there = np.intersect1d(share.rows, other.rows, return_indices=True)
            if len(rows):
                unequal[rows] |= unequal_numbers(_numbers(share)[here], _numbers(other)[there])
        if not all(math.isclose(a, b, rel_tol=1e-12) for a, b in zip(_totals(ours), _totals(theirs))):
            unequal[0, 0] |= not unequal.any()
    return Pair(
        _standing_for(pair.target, 1.0 + unequal), _standing_for(pair.golden, np.ones(unequal.shape)), pair.tokens
    )


def _numbers(share: Share) -> Array:
    numbers = np.moveaxis(np.asarray(share.piece.numbers()), share.axes, range(len(share.axes)))
    return np.asarray(numbers.reshape(math.prod(numbers.shape[: len(share.axes)]), -1)[share.taken])


def _totals(shares: list[Share]) -> Array:
    return np.asarray(np.sum([share.piece.totals for share in shares], axis=0))


def _standing_for(side: Assembly, rows: Array) -> Assembly:
    sums = rows.sum(axis=1)
    sketch = RowSketch(side.width, np.linalg.norm(rows, axis=1), sums, sums[:, None] * np.ones(2, complex))
    return replace(side, versions=side.versions[:1], stand_in=sketch)
