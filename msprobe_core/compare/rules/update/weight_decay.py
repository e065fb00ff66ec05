"""One run shrinks its weights more than the other."""

from msprobe_core.compare.rules.case import Reason
from msprobe_core.compare.rules.update.case import UpdateCase


def weight_decay(case: UpdateCase) -> Reason | None:
    if case.deviation.stage != "decay":
        return None
    growth = case.deviation.ratio - 1
    where = "in the golden run" if growth > 0 else "here"
    message = f"the update shrinks {case.what} by {abs(growth):.1e} of their norm more {where}, as weight decay does"
    return Reason(message, {"shrinkage": -growth})
