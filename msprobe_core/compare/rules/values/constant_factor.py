"""Every element is multiplied by one number."""

from msprobe_core.compare.measure import patterns
from msprobe_core.compare.pair.estimate import estimate
from msprobe_core.compare.rules.case import Case, Reason


def constant_factor(case: Case) -> Reason | None:
    target, golden = case.value.target, case.value.golden
    factor = target and golden and patterns.constant_factor(target, golden, case.value.error)
    if target is None or golden is None or not factor:
        return None
    about = "about " if factor > 0 and estimate(target, golden, factor).error > case.noise else ""
    return Reason(
        f"{case.what} is {about}{factor / case.scale:.4g} times the golden one", {"factor": factor / case.scale}
    )
