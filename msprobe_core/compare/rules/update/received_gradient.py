"""A gradient is changed between the backward pass and the optimizer."""

import math

from msprobe_core.compare.rules.case import Reason
from msprobe_core.compare.rules.update.case import UpdateCase


def received_gradient(case: UpdateCase) -> Reason | None:
    deviation, ratio = case.deviation, case.deviation.ratio
    if deviation.stage != "gradient":
        return None
    if ratio in (0, math.inf):
        how = f"no gradient, or one of zeros, for {case.what} {'here' if ratio == 0 else 'in the golden run'}"
    elif deviation.is_stretched:
        how = f"a gradient for {case.what} that is {ratio:.3g} times the golden one"
    else:
        differs = "differs" if deviation.weights == 1 else "typically differs"
        how = f"a gradient for {case.what} that {differs} by {deviation.error:.1e}"
    advice = "; ".join(case.hints) or "look at the zeroing, reduction and clipping of gradients"
    message = f"the optimizer receives {how}, and the backward pass does not explain it: {advice}"
    return Reason(message, {"factor": ratio} if ratio < math.inf else {})
