"""The golden run computes the value from a tensor that this run has too, and never uses."""

from msprobe_core.compare.graph.nodes import Observation, Unpaired
from msprobe_core.compare.locate.site import origin_name
from msprobe_core.compare.pair.run import value_of
from msprobe_core.compare.rules.case import Case, Reason


def unused_value(case: Case) -> Reason | None:
    value, side = case.value, case.graph.pairing.target
    if value.phase != "forward" or not case.graph.sees_every_op or not all(case.unpaired):
        return None
    for node in value.gap():
        for operand in node.upstream if isinstance(node, Unpaired) and not node.in_target else ():
            leaf = operand.target if isinstance(operand, Observation) else None
            if leaf and leaf.is_float and leaf.requires_grad is not None and value_of(leaf) not in side.first_use:
                name = origin_name(side, leaf)
                return Reason(f"the golden run uses {name} here, and this run never uses it", {"unused": leaf.row})
    return None
