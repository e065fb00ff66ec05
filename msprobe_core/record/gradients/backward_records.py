"""Backward records: the gradients of a call, and those of a module's parameters."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

from msprobe_core.dump.entries import Entry
from msprobe_core.dump.names import ACCUMULATED, other_direction
from msprobe_core.record.backend import Autograd
from msprobe_core.record.calls.module_tree import ModulePath
from msprobe_core.record.collectors import LiveRecord
from msprobe_core.record.step import StepRecording
from msprobe_core.record.values.encoder import numbered


class BackwardRecords:
    """Writes a record for each backward pass through one forward call."""

    __slots__ = (
        "_api",
        "_forward",
        "_is_extra",
        "_is_frame",
        "_module",
        "_parent",
        "_passes",
        "_record",
        "_recording",
        "_selected",
        "_sketched",
        "gradient_of",
        "guarded",
    )

    gradient_of: tuple[Sequence[str], Sequence[str | None]]
    """The paths, in the forward record, of the tensors whose gradients come in and go out."""

    def __init__(
        self, recording: StepRecording, forward: LiveRecord, parent: str | None, module: str, is_frame: bool = False
    ) -> None:
        self._recording, self.guarded = recording, recording.guarded
        self._forward, self._api, self._sketched = forward.name, forward.api, forward.sketched
        self._parent, self._module, self._is_frame = parent, module, is_frame
        self._is_extra = forward.is_extra
        self._passes = 0
        self._record: LiveRecord | None = None
        self._selected = True

    def unfinished(self, finish: Callable[[], None]) -> None:
        self._recording.until_backward_ends(self, finish)

    def incoming(self, index: int, gradient: Any) -> None:
        record, recording = self._record or self._begin(), self._recording
        if self._selected and recording.inputs:
            record.body["input"][index] = recording.read_tensor(record, None, False, gradient, f"input.{index}")

    def outgoing(self, gradients: list[Any]) -> None:
        recording, record, api = self._recording, self._record, self._api
        recording.unfinished.pop(self, None)
        if record is None:
            return
        self._record = None
        if not recording.scope.selects_all:
            recording.scope.leave(record.name)
        if api is not None and api.container:
            recording.thread.backward_of = ""
        if not self._selected:
            return
        if recording.outputs:
            produced, entries = api is not None and not api.container, []
            for gradient, path in zip(gradients, numbered("output", len(gradients))):
                entries.append(
                    None if gradient is None else recording.read_tensor(record, None, produced, gradient, path)
                )
            record.body["output"] = entries
            if recording.op_gradients is not None:
                recording.op_gradients += filter(None, entries)
        if not recording.inputs:
            del record.body["input"]
        if self._is_frame:
            recording.writer.add_frame(record.name, record.body)
        else:
            recording.emit(record, self._parent and _backward_of(self._parent))
        if api is None:
            recording.checkpoint()

    def _begin(self) -> LiveRecord:
        name, api, scope = _backward_of(self._forward), self._api, self._recording.scope
        if self._passes:  # a graph that was retained is passed through again, under a number of its own
            label = name.rpartition(".backward")[0]
            label = label if api is None else label.rpartition(".")[0]
            number = self._recording.count(label)
            name = f"{label}.backward.{number}" if api is None else f"{label}.{number}.backward"
        self._passes += 1
        if api is not None and api.container:
            self._recording.thread.backward_of = self._module
        if scope.reaches_backward:
            self._selected = scope.enter(name)
        outputs, inputs = self.gradient_of
        body: Entry = {
            "input": [None] * len(outputs),
            "forward": self._forward,
            "gradient_of": {"input": outputs, "output": inputs},
        }
        record = self._record = LiveRecord(name, body, api)
        record.sketched, record.is_extra = self._sketched, self._is_extra
        return record


@lru_cache(maxsize=1 << 14)
def _backward_of(name: str) -> str:
    """Also for the name of a region, which has no direction."""
    return other_direction(name, "backward") if "forward" in name else name


class ParameterGradients:
    """Writes a `parameters_grad` record for each accumulation into one module's parameters."""

    def __init__(self, recording: StepRecording, autograd: Autograd, label: str, is_extra: bool) -> None:
        self._recording, self._autograd, self._is_extra = recording, autograd, is_extra
        self._label, self._sums_label = f"{label}.parameters_grad", f"{label}.{ACCUMULATED}"
        self._sums: LiveRecord | None = None
        """What the parameters hold after their latest gradients, where those were added to earlier ones."""
        self._record: LiveRecord | None = None
        self._watched: dict[str, tuple[Any, Callable[[], None]]] = {}
        """By name: the parameter, and what ends the watch."""

    @property
    def watches_any(self) -> bool:
        return bool(self._watched)

    def watch(self, parameters: Mapping[str, Any], is_idle: bool) -> None:
        """Called at each use, since a module may have been unfrozen or given other parameters by now."""
        watch = self._autograd.watch_idle_parameter if is_idle else self._autograd.watch_parameter
        for name, parameter in parameters.items():
            known = self._watched.get(name)
            if known is None or known[0] is not parameter:
                remove = watch(parameter, partial(self._recording.guarded, self._arrived, name))
                if remove is not None:
                    if known is not None:
                        known[1]()
                    self._watched[name] = (parameter, remove)

    def remove(self) -> None:
        for _, remove in self._watched.values():
            remove()
        if self._record is not None:
            self._recording.guarded(self._finish)
        self._watched.clear()
        if self._sums is not None and self._sums.body:
            self._recording.writer.add_frame(self._sums.name, {"value": self._sums.body})

    def _arrived(self, name: str, gradient: Any) -> None:
        if self._record is not None and name in self._record.body:
            self._finish()
        if self._record is None:
            self._record = LiveRecord(f"{self._label}.{self._recording.count(self._label)}", {})
            self._record.is_extra = self._is_extra
            if len(self._watched) > 1:
                self._recording.until_backward_ends(self, self._finish)
        entry = self._recording.read_tensor(self._record, None, False, gradient, name)
        self._record.body[name], self._recording.parameter_gradients[id(self._watched[name][0])] = [entry], entry
        if self._recording.level.has_extra_frames:
            self._read_sum(name, gradient)
        if len(self._record.body) == len(self._watched):
            self._finish()

    def _read_sum(self, name: str, gradient: Any) -> None:
        held = self._autograd.held_gradient(self._watched[name][0], gradient)
        if held is None:
            if self._sums is not None:
                self._sums.body.pop(name, None)
            return
        if self._sums is None:
            self._sums = LiveRecord(f"{self._sums_label}.{self._recording.count(self._sums_label)}", {})
            self._sums.is_extra = True
        total = self._autograd.add(held, gradient)
        self._sums.body[name] = [self._recording.read_tensor(self._sums, None, True, total, name)]

    def _finish(self) -> None:
        self._recording.unfinished.pop(self, None)
        record, self._record = self._record, None
        if record is not None:
            record.body = {name: record.body[name] for name in self._watched if name in record.body}
            if record.is_extra:  # a frame has a `position`, which may also be the name of a parameter
                record.body = {"value": record.body}
            self._recording.emit(record, None)


class ParameterHooks:
    """The watches on the parameters of all modules. Without `autograd` there are none."""

    def __init__(self, recording: StepRecording, autograd: Autograd | None) -> None:
        self._recording = recording
        self._autograd = autograd
        self._by_label: dict[str, ParameterGradients] = {}

    def watch(self, place: ModulePath, parameters: Mapping[str, Any], is_extra: bool, is_idle: bool = False) -> None:
        if self._autograd is not None:
            if place.label not in self._by_label:
                self._by_label[place.label] = ParameterGradients(self._recording, self._autograd, place.label, is_extra)
            self._by_label[place.label].watch(parameters, is_idle)

    def watch_remaining(self, places: Iterable[ModulePath], is_extra: bool) -> None:
        """Those of modules that were not called: compiled ones, lists of parameters, weights used directly."""
        for place in places:
            known = self._by_label.get(place.label)
            if (known is None or not known.watches_any) and (own := self._recording.hooks.parameters(place.module())):
                self.watch(place, own, is_extra, is_idle=True)

    def remove(self) -> None:
        for gradients in self._by_label.values():
            gradients.remove()
        self._by_label.clear()
