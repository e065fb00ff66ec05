"""Integers or booleans differ, and no near tie explains it."""

from msprobe_core.compare.rules.case import Case, Reason
from msprobe_core.numerics.dtypes import is_float


def integers(case: Case) -> Reason | None:
    target, golden = case.value.target, case.value.golden
    if target is None or golden is None or is_float(target.dtype) or is_float(golden.dtype):
        return None
    mismatch = case.graph.ruler.mismatch(target, golden)
    kind = "booleans" if target.dtype == "bool" else "integers"
    if mismatch is None:
        return Reason(f"{case.what} holds other {kind}")
    count, differ = mismatch.differing, f"of the {target.size} {kind} in {case.what} differ"
    if not mismatch.is_exact:
        return Reason(f"about {count} {differ}", {"differing": count})
    first = [int(place[0]) for place in mismatch.places.nonzero() if len(place)]
    return Reason(f"{count} {differ}, the first at position {first}", {"differing": count, "first": first})
