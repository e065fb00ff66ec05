"""Integers or booleans differ, and no near tie explains it."""

from msprobe_core.compare.rules.case import Case, Reason
from msprobe_core.numerics.dtypes import is_float


def integers(case: Case) -> Reason | None:
    target, golden = case.value.target, case.value.golden
    if target is None or golden is None or is_float(target.dtype) or is_float(golden.dtype):
        return None
    unequal = case.graph.ruler.unequal(target, golden)
    kind = "booleans" if target.dtype == "bool" else "integers"
    if unequal is None:
        return Reason(f"{case.what} holds other {kind}")
    count, first = int(unequal.sum()), [int(place[0]) for place in unequal.nonzero() if len(place)]
    message = f"{count} of the {unequal.size} {kind} in {case.what} differ, the first at position {first}"
    return Reason(message, {"differing": count, "first": first})
