"""The error that a value would have if an earlier difference had only been handed on, and not undone."""

from msprobe_core.compare.graph.nodes import Graph, Node, Observation, Unpaired, Unrecorded
from msprobe_core.compare.predict.operation import excess, rms
from msprobe_core.ops.traits import Trait

# An attention's output is far smaller than its queries and keys, though nothing cancels. A wrong scale gives it 0.4.
_LARGEST_UNSEEN_CANCELLATION = 0.25


def share_in(graph: Graph, earlier: Observation, via: Node, value: Observation) -> float:
    """How much of `earlier`'s relative error `value` keeps. In a sum, a small term counts by its size."""
    scale = graph.loss_scale if earlier.target is None else 1.0
    return min(1.0, scale * rms(earlier.leaf) / (rms(value.leaf) or 1.0)) if _may_be_sum(graph, via, value) else 1.0


def _may_be_sum(graph: Graph, via: Node, value: Observation) -> bool:
    if value.role == "output":
        if graph.pairing.target.traits(value.call) & Trait.ADDITIVE:
            return True
    elif value.phase == "backward":  # gradients are summed wherever a value has several users
        return True
    if isinstance(via, Unpaired):
        return bool(graph.pairing.sides[not via.in_target].traits(via.call) & Trait.ADDITIVE)
    return isinstance(via, Unrecorded) and not graph.sees_every_op


def may_be_cancellation(graph: Graph, value: Observation) -> bool:
    """Whether code of which nothing is known may have made its error, by subtracting large values from one another."""
    is_known = value.role == "output" and bool(graph.pairing.target.traits(value.call))
    if is_known or value.error > _LARGEST_UNSEEN_CANCELLATION or value.target is None or value.golden is None:
        return False
    operands = [up for up in value.operands(value.gap()) if up.phase == value.phase and up.leaf.is_float]
    largest = max((rms(up.leaf) for up in operands), default=0.0)
    return value.allowed < value.error <= value.allowed * excess(largest, max(rms(value.target), rms(value.golden)))
