"""Observe the gradients of one call through hooks on the autograd nodes that are already there.

No node is added, so results keep their bits. Walking from the call's outputs to the edges that reach its inputs gives
the call's own share of each input's gradient, however many other calls use that input.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, Protocol

from msprobe_core.record.backend import Autograd, Edge

NamedTensors = list[tuple[str, Any]]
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

    __slots__ = (
        "_arrived",
        "_autograd",
        "_expected",
        "_mark",
        "_order",
        "_shares",
        "_wanted",
        "inputs",
        "outputs",
        "sink",
    )

    def __init__(self, autograd: Autograd, mark: Any, inputs: NamedTensors) -> None:
        self._autograd = autograd
        self._mark = mark
        self.inputs: list[str | None] = []
        """The path of the input that each outgoing gradient belongs to."""
        self.outputs: list[str] = []
        """The path of the output that each incoming gradient belongs to."""
        wanted: dict[tuple[Hashable, int], tuple[int, Any]] = {}
        self._wanted = wanted
        """By the key and slot of an edge: the input's index, and its shape if the edge has another."""
        for index, (path, tensor) in enumerate(inputs):
            self.inputs.append(path)
            for key, slot, _, shape in autograd.edges(tensor):
                # A tensor's own edge takes priority over its view's.
                if (key, slot) not in wanted or (shape is None and wanted[key, slot][1] is not None):
                    wanted[key, slot] = index, shape
        self._order: list[int | None] = []
        self._expected = self._arrived = 0
        self._shares: dict[int | None, Any] = {}

    def attach(self, outputs: NamedTensors, sink: GradientSink, in_node_order: bool = False) -> bool:
        """Hook the call's nodes; False if no output has a gradient. `in_node_order`, for an op, sorts its `inputs`."""
        self.sink = sink
        autograd, wanted, order, starts = self._autograd, self._wanted, self._order, {}
        for path, tensor in outputs:
            if not (edges := autograd.edges(tensor)):
                continue
            key, slot, node, shape = edges[0] if len(edges) == 1 else self._output_edge(edges)
            if node is None:
                continue
            passed_through = wanted[key, slot][0] if (key, slot) in wanted else None
            node.register_prehook(partial(sink.guarded, _before, self, len(self.outputs), slot, shape, passed_through))
            self.outputs.append(path)
            self._expected += 1
            if passed_through is not None:
                order.append(passed_through)
            elif wanted:
                starts[key] = node
        if starts:
            if in_node_order:
                self._walk(starts, autograd.is_older)
            else:
                self._walk(starts, autograd.older_than_module(self._mark, [key for key, _ in wanted]))
        wanted.clear()  # hooks that held nodes would make cycles, and keep activations alive
        if not in_node_order:
            self._order = list(range(len(self.inputs))) if order else []
        elif len(order) > 1 and len(set(order)) < len(order):
            self._order = [index for at, index in enumerate(order) if index is None or order.index(index) == at]
        paths, self.inputs = self.inputs, []
        for index in self._order:
            self.inputs.append(None if index is None else paths[index])
        return bool(self.outputs)

    def _output_edge(self, edges: Sequence[Edge]) -> Edge:
        """A view's own node drops out of the graph if the view is later written to, so a new base is preferred."""
        base = edges[-1]
        return edges[0] if base.node is None or self._autograd.is_older(base.node, self._mark) else base

    def _walk(self, starts: dict[Hashable, Any], is_older: Callable[[Any, Any], bool]) -> None:
        key_of, mark, wanted, order = self._autograd.key, self._mark, self._wanted, self._order
        visited = set(starts)
        for start in starts.values():
            pending = [] if is_older(start, mark) else [start]
            while pending:
                node = pending.pop()
                depth, reached = len(pending), []
                for slot, (child, child_slot) in enumerate(node.next_functions):
                    if child is None:
                        if node is start:
                            order.append(None)
                    elif claim := wanted.get((key := key_of(child), child_slot)) or self._through_cast(child):
                        reached.append((slot, claim))
                        order.append(claim[0])
                    elif key not in visited and not is_older(child, mark):
                        visited.add(key)
                        pending.insert(depth, child)  # below its earlier siblings, so that they are visited first
                if reached:
                    self._expected += 1
                    self._autograd.hook_node(node, partial(self.sink.guarded, _after, self, tuple(reached)))

    def _through_cast(self, node: Any) -> tuple[int, Any] | None:
        """Behind a shared cast the gradients of all its users are summed, so this call's share is taken before it."""
        edge = self._autograd.reused_cast(node)
        claim = edge and self._wanted.get((edge.key, edge.slot))
        return (claim[0], edge.shape) if edge and claim else None

    def _before(self, index: int, slot: int, shape: Any, passed_through: int | None, gradients: Sequence[Any]) -> None:
        gradient = gradients[slot]
        if gradient is not None:
            if shape is not None:
                gradient = self._autograd.reshape(gradient, shape)
            self.sink.incoming(index, gradient)
            if passed_through is not None:
                self._add_share(passed_through, gradient)
        self._count()

    def _after(self, reached: Sequence[tuple[int, tuple[int, Any]]], gradients: Sequence[Any], _: Any = None) -> None:
        for slot, (index, shape) in reached:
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
            self.sink.unfinished(self._finish)

    def _finish(self) -> None:
        if self._arrived:
            shares, self._shares, self._arrived = self._shares, {}, 0
            self.sink.outgoing(list(map(shares.get, self._order)))


# Plain functions: a step keeps thousands of hooks, and the garbage collector would visit a bound method in each.
_before, _after = GradientWatch._before, GradientWatch._after
