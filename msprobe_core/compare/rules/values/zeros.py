"""One run has only zeros."""

from msprobe_core.compare.rules.case import Case, Reason


def zeros(case: Case) -> Reason | None:
    target, golden = case.value.target, case.value.golden
    if target is None or golden is None or target.size == 1 or bool(target.norm) == bool(golden.norm):
        return None
    return Reason(f"{case.what} is all zeros {'in the golden run' if target.norm else 'here'}")
