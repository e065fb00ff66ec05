"""A wrong function in one layer is wrong in the others too, where the first layer's error hides it."""

from collections.abc import Hashable, Iterable

from msprobe_core.compare.blame.conventions import place_of
from msprobe_core.compare.blame.proof import computes
from msprobe_core.compare.graph.nodes import Graph, Observation, Unpaired
from msprobe_core.numerics.pairwise import AGREE


def made_by_same_code(graph: Graph, blamed: Iterable[Observation]) -> list[Observation]:
    """The values that each run computes just as it does one of the `blamed`, these included."""
    functions = {function for value in blamed if (function := _function_of(graph, value)) is not None}
    places = {place for place, _ in functions}
    differing = (value for value in graph.observations if value.error and value.role == "passed") if places else ()
    return [value for value in differing if place_of(value) in places and _function_of(graph, value) in functions]


def _function_of(graph: Graph, value: Observation) -> tuple[Hashable, Hashable] | None:
    """Its place, and the calls of both runs that make it. None unless they make it from one tensor alone.

    With a weight or a mask among the operands, the same lines may be right in another layer.
    """
    gap = value.gap()
    steps = [node for node in gap if isinstance(node, Unpaired)]
    if value.phase != "forward" or not steps or len(steps) < len(gap) or len(set(value.operands(gap))) != 1:
        return None
    only_moves = not any(computes(graph.pairing.sides[not node.in_target], node.call) for node in steps)
    if only_moves and value.error < AGREE:
        return None  # elements in a wrong order would be unrelated
    calls = []
    for node in steps:
        call, side = node.call, graph.pairing.sides[not node.in_target]
        has_other_operand = any(leaf.size != value.leaf.size for leaf in call.leaves if leaf.is_tensor)
        if has_other_operand or not call.source or call.tensors("parameters"):
            return None
        calls.append((node.in_target, call.op, call.source, repr(side.vocabulary.settings(call))))
    return place_of(value), tuple(calls)
