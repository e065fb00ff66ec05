"""The error is within rounding as a whole, and has a direction, which rounding has not."""

from msprobe_core.compare.rules.case import Case, Reason


def directed_error(case: Case) -> Reason | None:
    departure, target, golden = case.value.departure, case.value.target, case.value.golden
    if departure is None or case.value.error > case.value.allowed or target is None or golden is None:
        return None
    if departure.kind == "factor" and golden.norm:
        ratio = target.norm / golden.norm / case.scale
        shown = f"has {ratio:.4g} times the golden one's norm, where rounding explains ±{departure.bound:.1%}"
        return Reason(f"{case.what} {shown}", {"factor": ratio, "factor_bound": departure.bound})
    if departure.kind == "offset":
        offset = (target.statistics[2] or 0.0) / case.scale - (golden.statistics[2] or 0.0)
        excess = departure.size / departure.bound
        shown = f"has an offset of {offset:.3g} in its mean, {excess:.1f} times what rounding explains"
        return Reason(f"{case.what} {shown}", {"offset": offset})
    if departure.kind == "range":
        here, there = (f"{leaf.statistics[1]:.4g} to {leaf.statistics[0]:.4g}" for leaf in (target, golden))
        shown = f"one of these ends is {departure.size:.2g} away from what the function makes of that run's own input"
        return Reason(f"{case.what} spans {here} here and {there} in the golden run: {shown}", {"gap": departure.size})
    if departure.kind == "extreme":
        ours, theirs = (max(abs(number or 0.0) for number in leaf.statistics[:2]) for leaf in (target, golden))
        shown = f"has a largest magnitude of {ours / case.scale:.4g} here and {theirs:.4g} in the golden run"
        return Reason(f"{case.what} {shown}, though most elements agree", {"largest": [ours / case.scale, theirs]})
    return None
