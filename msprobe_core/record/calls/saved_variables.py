"""Level `debug`: the variables that a program saves by name, and their gradients."""

from functools import partial
from typing import Any

from msprobe_core.record.collectors import LiveRecord
from msprobe_core.record.step import StepRecording


def save_variable(recording: StepRecording, variable: Any, name: str, save_backward: bool) -> None:
    number = recording.count(name)
    record = LiveRecord(f"{name}.{number}.debug", {})
    on_tensor = recording.reader(record, None, True)
    recording.writer.add(record.name, recording.encoder.encode(variable, "", lambda t, path: on_tensor(t, path[1:])))
    if save_backward and recording.hooks.autograd is not None:
        _SavedGradients(recording, f"{name}_grad.{number}.debug").watch(variable)
    recording.checkpoint()


class _SavedGradients:
    """Mirrors a variable, with each tensor's gradient once it has been computed and null for everything else."""

    def __init__(self, recording: StepRecording, name: str) -> None:
        self._recording = recording
        self._record = LiveRecord(name, {})
        self._removers: list[Any] = []

    def watch(self, variable: Any) -> None:
        self._mirror = self._recording.encoder.encode(variable, "", self._hook)
        if self._removers:
            self._recording.unfinished[self] = self._finish

    def _hook(self, tensor: Any, path: str) -> Any:
        autograd = self._recording.hooks.autograd
        assert autograd is not None
        arrived = partial(self._recording.guarded, self._arrived, path)
        for edge in autograd.edges(tensor)[:1]:
            if edge.node is None:
                self._removers.append(autograd.watch_parameter(tensor, arrived))
            else:
                edge.node.register_prehook(lambda gradients, slot=edge.slot: arrived(gradients[slot]))
                self._removers.append(None)
        return path

    def _arrived(self, path: str, gradient: Any) -> None:
        if gradient is not None:
            self._record.body[path] = self._recording.reader(self._record, None, True)(gradient, path[1:])

    def _finish(self) -> None:
        for remove in filter(None, self._removers):
            remove()
        self._recording.writer.add(self._record.name, self._fill(self._mirror))

    def _fill(self, node: Any) -> Any:
        """`node` is a tensor's path, a container of nodes, or the entry of a plain value."""
        if isinstance(node, list):
            return [self._fill(item) for item in node]
        if isinstance(node, dict) and not ("type" in node and ("value" in node or "shape" in node)):
            return {key: self._fill(item) for key, item in node.items()}
        return self._record.body.get(node) if isinstance(node, str) else None
