"""The optimizer treats a parameter with other settings."""

import math

from msprobe_core.compare.rules.case import Reason
from msprobe_core.compare.rules.update.case import UpdateCase


def optimizer_setting(case: UpdateCase) -> Reason | None:
    deviation, step = case.deviation, case.deviation.weight.step
    if deviation.stage != "settings" or step is None:
        return None
    found = [one for one in step.settings if one.decisive]
    message = "the optimizer's " + "; ".join(one.message for one in found)
    message += f" for {deviation.weight.label}" * (deviation.weights == 1)
    if deviation.is_stretched and deviation.error > 0.01 and 0 < deviation.ratio < math.inf:
        message += f", and the step goes {deviation.ratio:.3g} times as far"
    return Reason(message, {one.name: list(one.values) for one in found})
