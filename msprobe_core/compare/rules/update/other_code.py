"""Only one run changes a weight outside its optimizer's step."""

from msprobe_core.compare.rules.case import Reason
from msprobe_core.compare.rules.update.case import UpdateCase


def other_code(case: UpdateCase) -> Reason | None:
    if case.deviation.stage != "outside":
        return None
    where = "here" if case.deviation.ratio > 1 else "in the golden run"
    return Reason(
        f"code outside the optimizer's step also changes the weights {where}, and in the other run it does not:"
        f" look at what writes to {case.what.rstrip(',')}"
    )
