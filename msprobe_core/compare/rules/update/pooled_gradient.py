"""Weights that each run stores in its own way, such as fused ones, get different gradients."""

from msprobe_core.compare.rules.case import Reason
from msprobe_core.compare.rules.update.case import UpdateCase

_MOST_NAMED = 3


def pooled_gradient(case: UpdateCase) -> Reason | None:
    deviation, pooled = case.deviation, case.deviation.weight.pooled
    if deviation.stage != "gradient" or deviation.weights > 1 or pooled is None:
        return None
    ours, theirs = (", ".join(paths[:_MOST_NAMED]) + (" and more" if paths[_MOST_NAMED:] else "") for paths in pooled)
    return Reason(
        f"the gradient of {ours} differs by {deviation.error:.1e} from that of {theirs}, which the golden run has in"
        " its place: look at the backward pass there, at hooks, and at the reduction and clipping of gradients",
        {"parts": list(pooled[0]), "golden_parts": list(pooled[1])},
    )
