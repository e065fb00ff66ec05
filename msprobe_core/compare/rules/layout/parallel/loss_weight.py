"""`loss_weight`: the backward pass of one rank begins with larger or smaller gradients than those of the others."""

import math

import numpy as np

from msprobe_core.compare.rules.layout.blamed import Blamed, LayoutReason


def loss_weight(blamed: Blamed) -> LayoutReason | None:
    factors = blamed.merger.factors
    if not blamed.is_weight_gradient or factors is None:
        return None
    factors = 1 / factors if blamed.which else factors
    ranks = np.array([batch.passes[-1].rank for batch in blamed.run.batches])[blamed.arrangement.batch]
    weights = {int(rank): float(np.median(factors[ranks == rank])) for rank in np.unique(ranks)}
    right, wrong = min(weights, key=weights.__getitem__), max(weights, key=weights.__getitem__)
    if weights[wrong] / weights[right] < 1 + math.sqrt(blamed.roundoff):
        return None
    gradients = [(other.actual.features, other.expected.features) for other in blamed.gradients()]
    if sum(np.vdot(actual - expected, expected) for actual, expected in gradients) < 0:  # too small on the whole
        right, wrong = wrong, right
    factor = weights[wrong] / weights[right]
    message = f"the loss of rank {wrong} weighs {factor:.3g} times as much as that of rank {right}, token for token"
    return LayoutReason("loss_weight", message, {"factor": factor, "right_rank": right}, is_general=True, rank=wrong)
