"""The frame of the weights that change outside every optimizer's step that was seen.

A compiled step and an update by hand call no hook. So the weights are read as a recording begins and as it ends.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

from msprobe_core.dump.entries import Entry, encodable
from msprobe_core.dump.schema import UNOBSERVED_UPDATE
from msprobe_core.record.calls.module_tree import ModuleTree
from msprobe_core.record.calls.optimizer_steps import OptimizerStep, content_of_entry
from msprobe_core.record.step import StepRecording

_LABEL = f"Optimizer.{UNOBSERVED_UPDATE}.step"


class UnobservedUpdates:
    def __init__(self, recording: StepRecording, tree: ModuleTree) -> None:
        self._recording, self._tree = recording, tree
        self._values = recording.collector.context.values
        is_whole = recording.inputs and recording.outputs and not recording.writer.header["filtered"]
        self._is_on = is_whole and recording.hooks.may_train()
        self._at_start: dict[str, Entry] = {}
        self._at_first_use: dict[str, Entry] = {}
        self._steps: list[OptimizerStep] = []

    def read_new_weights(self) -> None:
        """As the recording begins, and again when a model has been found."""
        if self._is_on:
            for path, weight in self._weights():
                if path not in self._at_start:
                    self._at_start[path] = self._values.entry_aside(weight, "", sketched=False)

    def note_use(self, module: str, parameters: dict[str, Entry]) -> None:
        """Weights that were loaded or gathered before their first use have not been updated."""
        for name, entry in parameters.items():
            self._at_first_use.setdefault(_path(module, name), entry)

    def note_step(self, step: OptimizerStep) -> None:
        self._steps.append(step)

    def end(self) -> None:
        """Optimizers with master copies write the model's weights when they please, so those tell nothing."""
        recording = self._recording
        if not self._at_start or recording.collector.finished or any(step.has_masters for step in self._steps):
            return
        recording.writer.header["watches_weights"] = True
        sketched = bool(recording.parameter_gradients)  # for comparing with another layout
        at_end = {
            path: self._values.entry_aside(weight, "", sketched)
            for path, weight in self._weights()
            if path in self._at_start
        }
        recording.when_resolved(partial(self._write, at_end))

    def _weights(self) -> Iterator[tuple[str, Any]]:
        """One that modules share comes once, under the first of its paths."""
        seen: set[int] = set()
        for place in list(self._tree.places.values()):
            for name, weight in self._recording.hooks.parameters(place.module()).items():
                if id(weight) not in seen:
                    seen.add(id(weight))
                    yield _path(place.path, name), weight

    def _write(self, at_end: dict[str, Entry]) -> None:
        """With no optimizer, the frame also lists the weights that have stayed as they were."""
        before = {path: self._before(path, entry) for path, entry in at_end.items()}
        readable = [path for path, entry in at_end.items() if _are_alike(before[path], entry)]
        changed = [path for path in readable if self._has_changed(path, before[path], at_end[path])]
        if not changed:
            return
        name = f"{_LABEL}.{self._recording.count(_LABEL)}"
        body = {
            section: {path: _with_origin(entries[path], f"{name}.{section}.{path}") for path in listed}
            for listed in [changed if self._steps else readable]
            for section, entries in (("parameters", before), ("parameters_after", at_end))
        }
        self._recording.writer.add_frame(name, body)

    def _before(self, path: str, at_end: Entry) -> Entry:
        """A call may have been given other weights than the module's own, or the whole of which this is a shard."""
        at_start, used = self._at_start[path], self._at_first_use.get(path)
        if used is None or not _are_alike(used, at_end):
            return at_start
        return at_start if _differ(used, at_start) and not _differ(at_start, at_end) else used

    def _has_changed(self, path: str, before: Entry, at_end: Entry) -> bool:
        """Whether it has changed before, between or after the optimizers' steps."""
        latest = before
        for step in self._steps:
            given, left = step.entries_of(path)
            if given is not None and left is not None:
                if _are_alike(given, latest) and _differ(given, latest):
                    return True
                latest = left
        return _are_alike(latest, at_end) and _differ(latest, at_end)


def _path(module: str, name: str) -> str:
    return encodable(f"{module}.{name}" if module else name)


def _are_alike(first: Entry, second: Entry) -> bool:
    """Whether both have values, of one shape and dtype."""
    has_values = first.get("Max") is not None and second.get("Max") is not None
    return has_values and (first["dtype"], list(first["shape"])) == (second["dtype"], list(second["shape"]))


def _differ(first: Entry, second: Entry) -> bool:
    return first is not second and content_of_entry(first) != content_of_entry(second)


def _with_origin(entry: Entry, row: str) -> Entry:
    return entry if entry["origin"] else {**entry, "origin": row}
