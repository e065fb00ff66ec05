"""The golden run computes the value from a tensor that this run has too, and never uses."""

from msprobe_core.compare.graph.nodes import Observation, Unpaired
from msprobe_core.compare.locate.helper_functions import shared_line
from msprobe_core.compare.locate.site import origin_name
from msprobe_core.compare.pair.run import value_of
from msprobe_core.compare.rules.case import Case, Reason


def unused_value(case: Case) -> Reason | None:
    value, side = case.value, case.graph.pairing.target
    if value.phase != "forward" or not case.graph.sees_every_op or not all(case.unpaired) or case.site.missing:
        return None
    if side.dump.header.isolated:
        return None  # the run goes on with the golden tensor in the place of its own
    for node in [node for node in value.gap() if isinstance(node, Unpaired) and not node.in_target]:
        for operand in node.upstream:
            leaf = operand.target if isinstance(operand, Observation) else None
            if leaf and leaf.is_float and leaf.requires_grad is not None and value_of(leaf) not in side.first_use:
                message = f"the golden run uses {origin_name(side, leaf)} here, and this run never uses it"
                source = shared_line(case.unpaired[0][0], node.call)
                return Reason(message, {"unused": leaf.row}, case.site._replace(source=source))
    return None
