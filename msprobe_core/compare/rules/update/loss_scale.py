"""The gradients are clipped, or applied, while they still carry the loss scale."""

import math

from msprobe_core.compare.rules.case import Reason
from msprobe_core.compare.rules.update.case import UpdateCase

_TOLERANCE = 0.2  # a ratio of norms this near the scale is taken for it


def loss_scale(case: UpdateCase) -> Reason | None:
    scale, (ours, theirs) = case.loss_scale, case.clipped_norms
    if case.deviation.stage != "gradient" or scale == 1:
        return None
    if ours and theirs and math.isclose(ours / theirs, scale, rel_tol=_TOLERANCE):
        message = (
            f"the gradients are clipped before they are unscaled: their norm still has the loss scale of {scale:g}"
        )
        return Reason(message, {"loss_scale": scale, "clipped_norm": [ours, theirs]})
    if math.isclose(case.deviation.ratio, scale, rel_tol=_TOLERANCE):
        return Reason(
            f"the optimizer receives gradients that still carry the loss scale of {scale:g}", {"loss_scale": scale}
        )
    return None
