"""A gradient changes between two calls, where no op runs."""

from msprobe_core.compare.graph.nodes import Observation
from msprobe_core.compare.rules.case import Case, Reason


def changed_gradient(case: Case) -> Reason | None:
    value = case.value
    if value.phase != "backward" or value.role != "passed" or value.scope is value.call:
        return None
    if value.scope is None and not any(isinstance(up, Observation) for up in value.upstream):
        return Reason("the loss, or its scale, differs")
    is_seen = case.graph.pairing.target.sees_every_gradient
    return Reason("the gradient of its output is changed on the way, as by a hook") if is_seen else None
