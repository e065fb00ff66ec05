"""Observe the gradients of one call through hooks on the autograd nodes that are already there.

No node is added, so results keep their bits. Walking from the call's outputs to the edges that reach its inputs gives
the call's own share of each input's gradient, however many other calls use that input.
"""

from collections.abc import Callable, Hashable, Sequence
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
        self._wanted: dict[tuple[Hashable, int], tuple[int, Any]] = {}
        """By the key and slot of an edge: the input's index, and its shape if the edge has another."""
        for index, (path, tensor) in enumerate(inputs):
            self.inputs.append(path)
            for key, slot, _, shape in autograd.edges(tensor):
                claim = self._wanted.setdefault((key, slot), (index, shape))
                if shape is None and claim[1] is not None:  # a tensor's own edge takes priority over its view's
                    self._wanted[key, slot] = (index, None)
        self._order: list[int | None] = []
        self._expected = self._arrived = 0
        self._shares: dict[int, Any] = {}

    def attach(self, outputs: NamedTensors, sink: GradientSink, in_node_order: bool = False) -> bool:
        """Hook the call's nodes; False if no output has a gradient. `in_node_order`, for an op, sorts its `inputs`."""
        self.sink = sink
        starts = []
        for path, tensor in outputs:
            edge = self._output_edge(tensor)
            if edge is not None:
                given = self._wanted.get((edge.key, edge.slot))
                passed_through = None if given is None else given[0]
                which = len(self.outputs), edge.slot, edge.shape, passed_through
                edge.node.register_prehook(_Hook(self, GradientWatch._before, which))
                self.outputs.append(path)
                self._expected += 1
                if given is not None:
                    self._order.append(given[0])
                elif self._wanted:
                    starts.append(edge.node)
        if starts:
            autograd, keys = self._autograd, (key for key, _ in self._wanted)
            self._walk(starts, autograd.is_older if in_node_order else autograd.older_than_module(self._mark, keys))
        self._wanted.clear()  # hooks that held nodes would make cycles, and keep activations alive
        if in_node_order:
            self._order, paths = _without_repeats(self._order), self.inputs
            self.inputs = [None if index is None else paths[index] for index in self._order]
        elif self._order:
            self._order = list(range(len(self.inputs)))
        else:
            self.inputs = []
        return bool(self.outputs)

    def _output_edge(self, tensor: Any) -> Edge | None:
        """A view's own node drops out of the graph if the view is later written to, so a new base is preferred."""
        edges = self._autograd.edges(tensor)
        if len(edges) > 1 and edges[-1].node is not None and not self._autograd.is_older(edges[-1].node, self._mark):
            return edges[-1]
        return edges[0] if edges and edges[0].node is not None else None

    def _walk(self, starts: list[Any], is_older: Callable[[Any, Any], bool]) -> None:
        key_of, mark, wanted = self._autograd.key, self._mark, self._wanted
        start_nodes = {key_of(node): node for node in starts if not is_older(node, mark)}
        visited, pending = set(start_nodes), list(reversed(start_nodes.values()))
        starts_left = len(pending)
        while pending:
            node = pending.pop()
            depth = len(pending)
            is_start = depth < starts_left
            starts_left -= is_start
            reached = []
            for slot, (child, child_slot) in enumerate(node.next_functions):
                if child is None:
                    if is_start:
                        self._order.append(None)
                    continue
                key = key_of(child)
                if claim := wanted.get((key, child_slot)):
                    reached.append((slot, *claim))
                    self._order.append(claim[0])
                elif key not in visited and not is_older(child, mark):
                    visited.add(key)
                    pending.insert(depth, child)  # below its earlier siblings, so that they are visited first
            if reached:
                self._expected += 1
                self._autograd.hook_node(node, _Hook(self, GradientWatch._after, tuple(reached)))

    def _before(self, which: tuple[int, int, Any, int | None], gradients: Sequence[Any]) -> None:
        index, slot, shape, passed_through = which
        gradient = gradients[slot]
        if gradient is not None:
            gradient = gradient if shape is None else self._autograd.reshape(gradient, shape)
            self.sink.incoming(index, gradient)
            if passed_through is not None:
                self._add_share(passed_through, gradient)
        self._count()

    def _after(self, reached: Sequence[tuple[int, int, Any]], gradients: Sequence[Any]) -> None:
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
            self.sink.unfinished(self._finish)

    def _finish(self) -> None:
        if self._arrived:
            shares, self._shares, self._arrived = self._shares, {}, 0
            self.sink.outgoing([None if index is None else shares.get(index) for index in self._order])


class _Hook:
    """Smaller than a partial. A step keeps thousands of hooks, and the garbage collector visits each."""

    __slots__ = ("_action", "_data", "_watch")

    def __init__(self, watch: GradientWatch, action: Callable[..., None], data: tuple[Any, ...]) -> None:
        self._watch, self._action, self._data = watch, action, data

    def __call__(self, gradients: Sequence[Any], _: Any = None) -> None:
        self._watch.sink.guarded(self._action, self._watch, self._data, gradients)


def _without_repeats(order: list[int | None]) -> list[int | None]:
    if len(set(order)) == len(order):
        return order
    return [index for place, index in enumerate(order) if index is None or order.index(index) == place]
