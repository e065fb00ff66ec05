"""Follow the errors of single rows, such as tokens, and the padding that only some rows hold."""

import math

from msprobe_core.compare.graph.nodes import Node, Observation
from msprobe_core.compare.predict import constants as c
from msprobe_core.compare.predict.operation import crest, rms


class RowModel:
    def __init__(self, rounding: float) -> None:
        """`rounding` is what a few ops add to exact inputs."""
        self._rounding = rounding
        self._padded: set[Node] = set()
        """The values whose padded positions differ."""

    def mixes_padding(self, node: Node) -> bool:
        """Whether its error includes padded positions that differ: it has no sketch by which to leave them out."""
        if not self._padded or self._padded.isdisjoint(node.upstream):
            return False
        if not isinstance(node, Observation):
            return True
        return not node.difference.rows and node.error > self._rounding

    def has_padding(self, node: Node) -> bool:
        return node in self._padded

    def note_padding(self, node: Node) -> None:
        """A value is measured over the same positions as its operands, or its error would seem to grow."""
        rows = None
        if isinstance(node, Observation):
            lessened = node.difference.without_padding
            if lessened and not self._padded.isdisjoint(node.upstream):
                node.difference, node.error = lessened, lessened.error
            rows = node.difference.rows
        if (rows and rows.padding_differs) or self.mixes_padding(node):
            self._padded.add(node)

    def bound(self, value: Observation, is_tight: bool) -> float:
        """For its worst row. Call it while the value still holds what it has inherited."""
        rows = value.difference.rows
        assert rows is not None
        floor = max(self._rounding / 2, c.RESOLUTION)
        general = c.ROW_GAIN * max(value.row_peak, rows.typical, value.drift, floor)
        if value.of_weight:  # each row comes from one feature, which may hold all the error that arrives
            general = max(general, value.inherited * math.sqrt(math.prod(value.leaf.tensor.shape[:-1])))
        if value.phase != "forward":  # the rows of a gradient differ widely in size and in error
            return general if rows.gross > c.GROSS_ERROR and not value.follows_jump else math.inf
        if len(value.leaf.tensor.shape) > 3:  # the rows of an image are channels, each with a gain of its own
            return c.CHANNEL_GAIN * general
        if not is_tight:
            return general
        # If typical rows have gained error here, the worst has gained as much.
        growth = max(1.0, rows.typical / value.row_error) if value.row_error else 1.0
        return max(c.ROW_GAIN * max(rows.typical, floor / 2), c.WORST_ROW_GAIN * value.row_peak * growth)

    def hand_on(self, node: Node) -> None:
        """A value without a sketch hands on what is known of the rows before it, as far as its own error allows."""
        rows = node.difference.rows if isinstance(node, Observation) else None
        if rows and rows.worst:
            node.row_error, node.row_peak = rows.typical, rows.worst
            return
        if isinstance(node, Observation) and not node.is_hidden:
            # A large element can hide that much in the other rows.
            hidden = node.error * crest(node.leaf, rms(node.leaf)) if node.error else 0.0
            node.row_error = min(node.row_error, hidden)
            node.row_peak = min(node.row_peak, hidden * math.sqrt(math.prod(node.leaf.tensor.shape[:-1])))
        node.row_error, node.row_peak = max(node.row_error, node.carried), max(node.row_peak, node.carried)
