"""The value passes through a coarser dtype than the golden one, and is off by about that dtype's rounding."""

from msprobe_core.compare.rules.case import Case, Reason
from msprobe_core.numerics.dtypes import roundoff

_ROUNDINGS = 20  # a few ops in that dtype


def cast(case: Case) -> Reason | None:
    target, golden = case.value.target, case.value.golden
    if target is None or golden is None:
        return None
    ours, theirs = (
        max(
            (leaf, *(made for call in calls for made in call.tensors("output"))), key=lambda one: roundoff(one.dtype)
        ).dtype
        for leaf, calls in zip((target, golden), case.unpaired)
    )
    error = max(case.value.error, case.value.worst_row)
    if ours == theirs or error > _ROUNDINGS * max(roundoff(ours), roundoff(theirs)):
        return None
    if roundoff(ours) < roundoff(theirs):
        return Reason(
            f"{case.what} stays {ours} here and is rounded to {theirs} in the golden run", {"dtype": [ours, theirs]}
        )
    return Reason(
        f"{case.what} is rounded to {ours} here and stays {theirs} in the golden run", {"dtype": [ours, theirs]}
    )
