"""`mean_of_means`: each batch's loss is a mean over its own labels, so those of small batches count for more."""

import numpy as np

from msprobe_core.compare.rules.layout.blamed import EXPLAINED, Blamed, LayoutReason


def mean_of_means(blamed: Blamed) -> LayoutReason | None:
    merger = blamed.merger
    gradients = (merged for merged in merger.merged.values() if merged.is_gradient)
    first = next((gradient for gradient in gradients if gradient.pair.tokens is not None), None)
    if not blamed.is_weight_gradient or merger.factors is None or first is None or first.pair.tokens is None:
        return None
    counted = first.pair.tokens[blamed.at(first).expected.norms > 0]
    _, places, counts = np.unique(blamed.arrangement.batch[counted], return_index=True, return_counts=True)
    if len(set(counts)) < 2:
        return None
    weights = merger.factors[counted[places]] ** (-1 if blamed.which else 1)
    if np.log(weights * counts).std() > EXPLAINED * np.log(counts).std():
        return None
    message = (
        f"the loss is a mean of its batches' means: they have {counts.min()} to {counts.max()} {merger.tokens.unit}s"
        f" that count, so one in the smallest weighs {weights.max() / weights.min():.3g} times one in the largest"
    )
    return LayoutReason("mean_of_means", message, {"counts": counts.tolist()}, is_general=True)
