"""An op takes a tensor that no recorded call has made, and that differs."""

from msprobe_core.compare.locate.site import makers
from msprobe_core.compare.rules.case import Case, Reason, named


def kept_tensor(case: Case) -> Reason | None:
    value, pairing, owner = case.value, case.graph.pairing, case.value.scope
    if (
        value.phase != "forward"
        or value.role != "passed"
        or owner in (None, value.call)
        or not pairing.target.sees_every_op
    ):
        return None
    if any(makers(pairing, value)):
        return None
    origin = "a tensor that the model keeps"
    if owner is not None and not owner.leaves:
        origin += ", or input data"
    return Reason(f"{named(value.call)} is given {origin}, and that differs")
