"""Backward records: the gradients of a call, and those of a module's parameters."""

from collections.abc import Callable
from functools import partial
from typing import Any

from msprobe_core.dump.entries import Entry
from msprobe_core.dump.names import other_direction
from msprobe_core.record.backend import Api, Autograd
from msprobe_core.record.collectors import Record
from msprobe_core.record.gradients import GradientWatch
from msprobe_core.record.recording import Recording


class _AwaitsGradients:
    def __init__(self, recording: Recording, autograd: Autograd) -> None:
        self._recording = recording
        self._autograd = autograd

    def guarded(self, action: Callable[..., None], *args: Any) -> None:
        self._recording.guarded(action, *args)

    def unfinished(self, finish: Callable[[], None]) -> None:
        self._recording.unfinished[self] = finish
        self._autograd.after_backward(partial(self.guarded, finish))


class BackwardRecords(_AwaitsGradients):
    """Writes a record for each backward pass through one forward call."""

    def __init__(
        self,
        recording: Recording,
        autograd: Autograd,
        forward: str,
        api: Api | None,
        parent: str | None,
        is_frame: bool,
    ) -> None:
        super().__init__(recording, autograd)
        self._forward = forward
        self._api = api
        self._parent = parent
        self._is_frame = is_frame
        self._passes = 0
        self._record: Record | None = None
        self._selected = True

    def describe(self, watch: GradientWatch) -> None:
        self._gradient_of: dict[str, list[Any]] = {"input": watch.outputs, "output": watch.inputs}

    def incoming(self, index: int, gradient: Any) -> None:
        record = self._record or self._begin()
        if self._selected and self._recording.options.wants("input", "output"):
            record.body["input"][index] = self._recording.taker(record, None, True)(gradient, f"input.{index}")

    def outgoing(self, gradients: list[Any]) -> None:
        recording = self._recording
        recording.unfinished.pop(self, None)
        record, self._record = self._record, None
        if record is None:
            return
        recording.scope.leave(record.name)
        if not self._selected:
            return
        if recording.options.wants("output", "input"):
            take = recording.taker(record, None, True, produced=self._api is not None and not self._api.container)
            record.body["output"] = [
                None if gradient is None else take(gradient, f"output.{index}")
                for index, gradient in enumerate(gradients)
            ]
        if not recording.options.wants("input", "output"):
            del record.body["input"]
        if self._is_frame:
            recording.writer.add_frame(record.name, record.body)
        else:
            recording.emit(record, self._parent and _backward_of(self._parent))
        if self._api is None:
            recording.checkpoint()

    def _begin(self) -> Record:
        name = other_direction(self._forward, "backward")
        if self._passes:  # a graph that was retained is passed through again, under a number of its own
            label = name.rpartition(".backward")[0]
            label = label if self._api is None else label.rpartition(".")[0]
            number = self._recording.count(label)
            name = f"{label}.backward.{number}" if self._api is None else f"{label}.{number}.backward"
        self._passes += 1
        scope = self._recording.scope
        self._selected = scope.selects_all or not scope.reaches_backward or scope.enter(name)
        body: Entry = {
            "input": [None] * len(self._gradient_of["input"]),
            "forward": self._forward,
            "gradient_of": self._gradient_of,
        }
        self._record = Record(name, body, self._api)
        return self._record


def _backward_of(parent: str) -> str:
    return other_direction(parent, "backward") if "forward" in parent else parent


class ParameterGradients(_AwaitsGradients):
    """Writes a `parameters_grad` record for each accumulation into one module's parameters."""

    def __init__(self, recording: Recording, autograd: Autograd, label: str, parameters: Any) -> None:
        super().__init__(recording, autograd)
        self._label = f"{label}.parameters_grad"
        self._record: Record | None = None
        removers = {
            name: autograd.watch_parameter(parameter, partial(self.guarded, self._arrived, name))
            for name, parameter in parameters.items()
        }
        self._removers = {name: remove for name, remove in removers.items() if remove is not None}

    def remove(self) -> None:
        for remove in self._removers.values():
            remove()

    def _arrived(self, name: str, gradient: Any) -> None:
        if self._record is not None and name in self._record.body:
            self._finish()
        if self._record is None:
            self._record = Record(f"{self._label}.{self._recording.count(self._label)}", {})
            if len(self._removers) > 1:
                self.unfinished(self._finish)
        self._record.body[name] = [self._recording.taker(self._record, None, True)(gradient, name)]
        if len(self._record.body) == len(self._removers):
            self._finish()

    def _finish(self) -> None:
        self._recording.unfinished.pop(self, None)
        record, self._record = self._record, None
        if record is not None:
            record.body = {name: record.body[name] for name in self._removers if name in record.body}
            self._recording.emit(record, None)
