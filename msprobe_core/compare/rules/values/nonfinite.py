"""One run has NaN or Inf."""

from msprobe_core.compare.rules.case import Case, Reason


def nonfinite(case: Case) -> Reason | None:
    target, golden = case.value.target, case.value.golden
    if target is None or golden is None or case.value.difference.relation != "nonfinite":
        return None
    is_here = bool(target.nonfinite - golden.nonfinite) or not golden.nonfinite - target.nonfinite
    kind = "NaN" if "nan" in (target if is_here else golden).nonfinite else "Inf"
    return Reason(f"{kind} first appears in {case.what} {'here' if is_here else 'in the golden run'}")
