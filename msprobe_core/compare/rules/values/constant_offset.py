"""One number is added to every element."""

from msprobe_core.compare.measure import patterns
from msprobe_core.compare.rules.case import Case, Reason


def constant_offset(case: Case) -> Reason | None:
    target, golden = case.value.target, case.value.golden
    if (
        target is None
        or golden is None
        or case.scale != 1
        or (golden.statistics[0] == golden.statistics[1] != 0 != target.norm and case.value.role != "weight")
    ):
        return None
    offset = patterns.constant_offset(target, golden, case.value.error)
    return None if offset is None else Reason(f"{case.what} is the golden one plus {offset:.4g}", {"offset": offset})
