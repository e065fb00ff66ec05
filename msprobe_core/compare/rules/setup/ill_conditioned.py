"""A call is right, and magnifies the rounding of its input until the results differ."""

from msprobe_core.compare.graph.nodes import Observation
from msprobe_core.compare.rules.case import Case, Reason, named
from msprobe_core.numerics.dtypes import roundoff


def ill_conditioned(case: Case) -> Reason | None:
    value = case.value
    if (
        value.role != "output"
        or value.is_suspect
        or value.error <= value.tolerated
        or any(objection.decisive for objection in case.objections.get(value.call, ()))
    ):
        return None
    origin = value
    while earlier := [
        up for up in origin.upstream if isinstance(up, Observation) and up.error and up.role in ("output", "passed")
    ]:
        origin = max(earlier, key=lambda up: up.error)
    dtypes = [leaf.dtype for leaf in (origin.target, origin.golden) if leaf]
    message = f"{named(value.call)} magnifies an error of {value.inherited:.1e} in its input to {value.error:.1e}"
    if len(set(dtypes)) > 1:
        message += f"; that begins in {origin.leaf.row}, which is {dtypes[0]} here and {dtypes[1]} in the golden run"
    advice = f"compute it in a higher precision than {max(dtypes, key=roundoff)}"
    return Reason(f"{message}: {advice}", {"origin": origin.leaf.row, "dtype": dtypes})
