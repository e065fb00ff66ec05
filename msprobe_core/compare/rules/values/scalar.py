"""A single number differs."""

from msprobe_core.compare.rules.case import Case, Reason


def scalar(case: Case) -> Reason | None:
    target, golden = case.value.target, case.value.golden
    if target is None or golden is None or target.size != 1:
        return None
    ours, theirs = (leaf.statistics[0] if leaf.is_tensor else leaf.value for leaf in (target, golden))
    if case.value.phase == "backward" and ours and theirs:
        factor = ours / theirs / case.scale
        return Reason(f"{case.what} is {factor:.4g} times the golden one", {"factor": factor})
    shown = [f"{number:.6g}" if isinstance(number, float) else repr(number) for number in (ours, theirs)]
    return Reason(f"{case.what} is {shown[0]} here and {shown[1]} in the golden run", {"value": [ours, theirs]})
