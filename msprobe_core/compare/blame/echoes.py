"""Follow the errors that the causes found so far spread, so that a later value is not blamed for them again."""

import math
import sys

from msprobe_core.compare.graph.nodes import Node, Observation

_STANDS_OUT = 6.0  # behind a fault, errors are large and grow unevenly; a second fault must exceed them so many times
_KEPT = 0.8  # of an error, for each call: one large element hides it for a few calls, and not for a whole layer


class Echoes:
    def __init__(self) -> None:
        self.errors: dict[Node, float] = {}
        """Of each value that follows from a cause."""

    def brought_to(self, node: Node) -> float:
        largest = 0.0
        for source in node.upstream:
            if (error := self.errors.get(source, 0.0)) > largest:
                largest = error
        return largest

    def hand_on(self, node: Node, is_cause: bool) -> None:
        """Call it for each node, in the order of the graph."""
        brought = self.brought_to(node)
        if not (brought or is_cause):
            return
        if isinstance(node, Observation):
            is_magnified = not is_cause and node.tolerated < node.error <= node.allowed
            brought = max(_KEPT * brought, 0.0 if is_magnified else node.error, sys.float_info.min)
        self.errors[node] = brought

    def explain(self, value: Observation) -> bool:
        magnification = value.allowed / value.tolerated if 0 < value.tolerated < value.allowed < math.inf else 1.0
        error = value.error if value.is_beyond_bound else max(value.error, value.worst_row)
        return error <= _STANDS_OUT * self.brought_to(value) * magnification
