"""The shapes differ."""

from msprobe_core.compare.rules.case import Case, Reason


def shape(case: Case) -> Reason | None:
    target, golden = case.value.target, case.value.golden
    if (
        target is None
        or golden is None
        or (case.value.difference.relation not in ("shape", "layout") and case.value.error < 1)
    ):
        return None
    message = f"{case.what} has shape {target.shape} here and {golden.shape} in the golden run"
    return Reason(message, {"shape": [target.shape, golden.shape]}) if target.shape != golden.shape else None
