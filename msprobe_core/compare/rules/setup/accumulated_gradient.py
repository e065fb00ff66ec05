"""A weight's gradient is added to what the weight already holds, and that differs."""

from msprobe_core.compare.rules.case import Case, Reason


def accumulated_gradient(case: Case) -> Reason | None:
    value, (target, golden) = case.value, case.graph.pairing.sides
    is_ours = value.target is not None and value.target.call in target.dump.accumulated
    is_theirs = value.golden is not None and value.golden.call in golden.dump.accumulated
    if is_ours and is_theirs:
        return Reason(f"{case.what} is added to an earlier one in both runs, and the sums differ")
    if is_ours or is_theirs:
        where = "here" if is_ours else "in the golden run"
        return Reason(f"{case.what} is added to an earlier one only {where}: check where zero_grad is called")
    return None
