"""A call gives other values when it is run again for the backward pass."""

from msprobe_core.compare.rules.case import Case, Reason, named
from msprobe_core.ops.traits import Trait


def recomputation(case: Case) -> Reason | None:
    value = case.value
    if value.role != "recomputed":
        return None
    where = "here" if value.leaf.call.is_recompute else "in the golden run"
    message = f"{named(value.call)} gives another result when it is recomputed for the backward pass {where}"
    if case.graph.pairing.target.traits(value.call) & Trait.RANDOM:
        message += ": the checkpoint does not restore the random state"
    return Reason(message)
