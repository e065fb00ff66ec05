"""Observe the gradients of one call through hooks on the autograd nodes that are already there.

No node is added, so results keep their bits. Walking from the call's outputs to the edges that reach its inputs gives
the call's own share of each input's gradient, however many other calls use that input.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, Protocol

from msprobe_core.record.backend import Autograd, Edge

Found = list[tuple[str, Any]]
"""Tensors with their paths in a record."""


class GradientSink(Protocol):
    """Receives the gradients of one call, once for each backward pass through it."""

    @property
    def guarded(self) -> Callable[..., Any]:
        """Runs `action(*args)` unless recording has ended, and lets no exception out."""

    def incoming(self, index: int, gradient: Any) -> None:
        """The gradient of `watch.outputs[index]`."""

    def outgoing(self, gradients: list[Any]) -> None:
        """The gradients of `watch.inputs`, each None if it was not computed. This ends the pass."""

    def unfinished(self, finish: Callable[[], None]) -> None:
        """A pass has begun. If the framework never reports its end, `finish` ends it."""


class GradientWatch:
    """Created before a call, since an in-place call moves its inputs' edges; attached after it."""

    def __init__(self, autograd: Autograd, mark: Any, inputs: Found) -> None:
        self._autograd = autograd
        self._mark = mark
        self.inputs: list[str | None] = [path for path, _ in inputs]
        """The path of the input that each outgoing gradient belongs to."""
        self.outputs: list[str] = []
        """The path of the output that each incoming gradient belongs to."""
        self._wanted: dict[tuple[Hashable, int], tuple[int, Edge]] = {}
        for index, (_, tensor) in enumerate(inputs):
            for place, edge in enumerate(autograd.edges(tensor)):
                if place == 0 and self._wanted.get((edge.key, edge.slot), (0, edge))[1].shape is not None:
                    del self._wanted[edge.key, edge.slot]  # a tensor's own edge wins over its view's claim
                self._wanted.setdefault((edge.key, edge.slot), (index, edge))
        self._order: list[int | None] = []
        self._expected = self._arrived = 0
        self._shares: dict[int, Any] = {}

    def attach(self, outputs: Found, sink: GradientSink, in_node_order: bool = False) -> bool:
        """Hook the call's nodes; False if no output has a gradient. `in_node_order` sorts `inputs` by the graph."""
        self._sink = sink
        starts = []
        for path, tensor in outputs:
            edge = self._output_edge(tensor)
            if edge is not None:
                given = self._wanted.get((edge.key, edge.slot))
                passed_through = None if given is None else given[0]
                before = partial(sink.guarded, self._before, len(self.outputs), edge.slot, edge.shape, passed_through)
                edge.node.register_prehook(before)
                self.outputs.append(path)
                self._expected += 1
                if given is not None:
                    self._order.append(given[0])
                elif self._wanted:
                    starts.append(edge.node)
        self._walk(starts)
        self._wanted = {}  # hooks that held nodes would make cycles, and keep activations alive
        if in_node_order:
            self._order = [at for place, at in enumerate(self._order) if at is None or self._order.index(at) == place]
        else:
            self._order = list(range(len(self.inputs))) if self._order else []
        self.inputs = [None if index is None else self.inputs[index] for index in self._order]
        return bool(self.outputs)

    def _output_edge(self, tensor: Any) -> Edge | None:
        """A view's own node drops out of the graph if the view is later written to, so a new base is preferred."""
        edges = self._autograd.edges(tensor)
        if len(edges) > 1 and edges[-1].node is not None and not self._autograd.is_older(edges[-1].node, self._mark):
            return edges[-1]
        return edges[0] if edges and edges[0].node is not None else None

    def _walk(self, starts: list[Any]) -> None:
        key, is_older = self._autograd.key, self._autograd.is_older
        seen = set()
        pending = [(node, True) for node in reversed(starts) if not is_older(node, self._mark)]
        while pending:
            node, is_top = pending.pop()
            if key(node) in seen:
                continue
            seen.add(key(node))
            reached, deeper = [], []
            for slot, (child, child_slot) in enumerate(node.next_functions):
                if child is None:
                    self._order += [None] * is_top
                elif (wanted := self._wanted.get((key(child), child_slot))) is not None:
                    reached.append((slot, wanted[0], wanted[1].shape))
                    self._order.append(wanted[0])
                elif not is_older(child, self._mark):
                    deeper.append((child, False))
            pending += reversed(deeper)
            if reached:
                self._expected += 1
                node.register_hook(partial(self._sink.guarded, self._after, reached))

    def _before(self, index: int, slot: int, shape: Any, passed_through: int | None, gradients: Sequence[Any]) -> None:
        gradient = gradients[slot]
        if gradient is not None:
            gradient = gradient if shape is None else self._autograd.reshape(gradient, shape)
            self._sink.incoming(index, gradient)
            if passed_through is not None:
                self._add_share(passed_through, gradient)
        self._count()

    def _after(self, reached: list[tuple[int, int, Any]], gradients: Sequence[Any], _: Any) -> None:
        for slot, index, shape in reached:
            if (share := gradients[slot]) is not None:
                self._add_share(index, share if shape is None else self._autograd.reshape(share, shape))
        self._count()

    def _add_share(self, index: int, share: Any) -> None:
        self._shares[index] = self._autograd.add(self._shares[index], share) if index in self._shares else share

    def _count(self) -> None:
        self._arrived += 1
        if self._arrived == self._expected:
            self._finish()
        elif self._arrived == 1:  # some hooks never fire: an output is unused, or only some gradients are asked for
            self._sink.unfinished(self._finish)

    def _finish(self) -> None:
        if self._arrived:
            shares, self._shares, self._arrived = self._shares, {}, 0
            self._sink.outgoing([None if index is None else shares.get(index) for index in self._order])
