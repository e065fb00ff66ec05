"""How much each batch's gradients weigh.

A batch's loss is scaled in one place or another: by its own size, by the number of micro-batches, or later by the
reduction between ranks. So the factor is measured once, where the backward pass begins, and all later gradients of the
batch are held to it. Whether the factors were right shows in what the optimizer receives.
"""

import numpy as np

from msprobe_core.compare.align.match.sequences import TokenMap
from msprobe_core.compare.align.merge.assembly import Pair
from msprobe_core.numerics.dtypes import Array


def batch_factors(first: Pair, tokens: TokenMap, loss_scale: float) -> Array:
    """For each token, how many times its golden gradient the target's is. Tokens that share both batches share it."""
    sides = tokens.target, tokens.golden
    if first.tokens is None or all(len(side.grids) == 1 and not side.leftovers.missing for side in sides):
        return np.full(tokens.count, loss_scale)
    cells = np.unique(tokens.target.batch * len(tokens.golden.grids) + tokens.golden.batch, return_inverse=True)[1]
    ours, theirs = (
        np.bincount(cells[first.tokens], sketch.squared_norms, cells.max() + 1) for sketch in first.sketches()
    )
    known = (ours > 0) & (theirs > 0)
    if not known.any():
        return np.full(tokens.count, loss_scale)
    factors = np.sqrt(ours / np.where(known, theirs, 1))
    return np.where(known, factors, np.median(factors[known]))[cells]
