"""The optimizer treats a parameter with other settings."""

import math

from msprobe_core.compare.rules.case import Reason
from msprobe_core.compare.rules.update.case import UpdateCase

_WORTH_SAYING = 0.01  # a smaller change of the step's length would print as 1


def optimizer_setting(case: UpdateCase) -> Reason | None:
    deviation, step = case.deviation, case.deviation.weight.step
    if deviation.stage != "settings" or step is None:
        return None
    found = [difference for difference in step.settings if difference.decisive]
    message = "the optimizer's " + "; ".join(difference.message for difference in found)
    if deviation.weights == 1:
        message += f" for {deviation.weight.label}"
    elif deviation.spared:
        message += f" for {case.what} and agrees for {deviation.spared}"
    if deviation.is_stretched and deviation.error > _WORTH_SAYING and 0 < deviation.ratio < math.inf:
        message += f", and the step goes {deviation.ratio:.3g} times as far"
    return Reason(message, {difference.name: list(difference.values) for difference in found})
