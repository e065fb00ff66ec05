"""A framework's own layer and the op inside it take and give the same tensors, and none of the program's code runs
between them. So each tensor is read once for both, and one watch gives both their gradients."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from msprobe_core.record.gradients.backward_records import BackwardRecords
from msprobe_core.record.gradients.graph_hooks import GradientWatch, NamedTensors
from msprobe_core.record.values.readings import Readings


@dataclass(slots=True)
class _Op:
    inputs: NamedTensors
    outputs: NamedTensors
    watch: GradientWatch


class PlainLayer:
    """A running call of a module for which `HookManager.is_plain` holds."""

    __slots__ = ("_inputs", "_only_op", "_ops", "_read", "_values")

    def __init__(self, values: Readings, inputs: NamedTensors, state: Iterable[Any]) -> None:
        self._values = values
        self._inputs = inputs
        self._read = [*(tensor for _, tensor in inputs), *state]
        """The tensors that were read since an op last ran."""
        self._ops = 0
        self._only_op: _Op | None = None

    def begin_op(self) -> list[Any]:
        """The tensors whose last reading holds until the op runs."""
        self._ops += 1
        read, self._read, self._only_op = self._read, [], None
        return read

    def end_op(self, inputs: NamedTensors, outputs: NamedTensors, watch: GradientWatch | None) -> None:
        self._read = [tensor for _, tensor in outputs]
        if self._ops == 1 and watch is not None:
            self._only_op = _Op(inputs, outputs, watch)

    @property
    def results(self) -> list[Any]:
        """The outputs of its last op, whose readings still hold."""
        return self._read if self._ops else []

    def share_watch(self, outputs: NamedTensors, records: BackwardRecords) -> bool:
        """Feed `records` from the watch of the layer's op. False unless that op is all that the layer did."""
        op = self._only_op
        if op is None or len(outputs) != len(op.outputs) or any(a[1] is not b[1] for a, b in zip(outputs, op.outputs)):
            return False
        own_path = {theirs: ours for (ours, _), (theirs, _) in zip(outputs, op.outputs)}
        watched = op.watch.inputs
        places = {id(tensor): watched.index(path) for path, tensor in op.inputs if path in watched}
        positions = [places.pop(id(tensor), None) for _, tensor in self._inputs]
        if positions.count(None) == len(positions):
            positions = []
        records.gradient_of = (
            [own_path[path] for path in op.watch.outputs],
            [path for path, _ in self._inputs[: len(positions)]],
        )
        op.watch.sink = _SharedSink(self._values, op.watch.sink, records, positions)
        return True


class _SharedSink:
    """Hands an op's gradients to its own sink, and then to its layer's."""

    __slots__ = ("_layer", "_op", "_positions", "_values", "guarded", "unfinished")

    def __init__(self, values: Readings, op: Any, layer: BackwardRecords, positions: list[int | None]) -> None:
        self._values, self._op, self._layer, self._positions = values, op, layer, positions
        self.guarded: Callable[..., Any] = op.guarded
        self.unfinished: Callable[[Callable[[], None]], None] = op.unfinished

    def incoming(self, index: int, gradient: Any) -> None:
        self._op.incoming(index, gradient)
        self._values.without_rereading((gradient,), self._layer.incoming, index, gradient)

    def outgoing(self, gradients: list[Any]) -> None:
        self._op.outgoing(gradients)
        own = [None if place is None else gradients[place] for place in self._positions]
        self._values.without_rereading(own, self._layer.outgoing, own)
