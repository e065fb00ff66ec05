"""Only one run's optimizer holds a parameter."""

from msprobe_core.compare.rules.case import Reason
from msprobe_core.compare.rules.update.case import UpdateCase


def not_optimised(case: UpdateCase) -> Reason | None:
    step = case.deviation.weight.step
    if case.deviation.stage != "gradient" or step is None or all(step.held):
        return None
    return Reason(f"no optimizer holds {case.what} {'in the golden run' if step.held[0] else 'here'}")
