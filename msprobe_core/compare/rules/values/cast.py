"""The value passes through a coarser dtype than the golden one, and is off by about that dtype's rounding."""

from msprobe_core.compare.rules.case import Case, Reason
from msprobe_core.dump.records import Call, Leaf
from msprobe_core.numerics.dtypes import roundoff

_ROUNDINGS = 20  # a few ops in that dtype


def cast(case: Case) -> Reason | None:
    target, golden = case.value.target, case.value.golden
    if target is None or golden is None:
        return None
    scope = case.value.scope
    scopes = scope, scope and case.graph.pairing.partner.get(scope)
    ours, theirs = map(_coarsest_dtype, (target, golden), case.unpaired, scopes)
    coarser = max((ours, theirs), key=roundoff)
    if roundoff(coarser) <= case.graph.pairing.sides[coarser != ours].precision.roundoff:
        return None  # that whole run computes in it, so the bound allows for it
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


def _coarsest_dtype(leaf: Leaf, unpaired: list[Call], scope: Call | None) -> str:
    """Of the value, of the calls that made it in one run only, and of the products in the code that made it."""
    dtypes = [leaf.dtype, *(made.dtype for call in unpaired for made in call.tensors("output"))]
    if scope is not None and scope.form.computes_in:
        dtypes.append(scope.form.computes_in)
    return max(dtypes, key=roundoff)
