"""The frame of an optimizer's step: each weight before and after it, and the gradient that the optimizer was given."""

from collections.abc import Hashable, Mapping
from functools import partial
from typing import Any

from msprobe_core.dump.entries import Entry
from msprobe_core.record.calls.arguments import plain_settings
from msprobe_core.record.calls.module_tree import ModuleTree
from msprobe_core.record.collectors import LiveRecord
from msprobe_core.record.step import StepRecording


class OptimizerStep:
    def __init__(self, recording: StepRecording, tree: ModuleTree, optimizer: Any, source: str | None) -> None:
        """Under a filter, only the weights of selected modules are recorded, unless it selects the step itself."""
        label = f"Optimizer.{type(optimizer).__name__}.step"
        body = {"settings": plain_settings(recording.hooks.settings(optimizer))}
        self._record = LiveRecord(f"{label}.{recording.count(label)}", body | ({"source": source} if source else {}))
        self._recording, self._tree, self._optimizer = recording, tree, optimizer
        self._updated: dict[str, Any] = {}
        self.has_masters = False
        """Whether it updates copies or shards of the model's weights."""
        recording.unfinished[self] = self.end
        self.read_inputs()

    def read_inputs(self) -> None:
        """Called again after each run of a closure. The first that has gradients to read counts."""
        recording, body = self._recording, self._record.body
        if "groups" in body or not recording.collector.wants_data or recording.collector.finished:
            return
        update = recording.hooks.pending_update(self._optimizer)
        if update is None:
            return
        known = self._tree.parameters()
        takes_all = recording.scope.enter(self._record.name) and recording.scope.is_listed(self._record.name)
        body["groups"], gradients, owners, states = [], {}, {}, {}
        for number, group in enumerate(update.groups):
            paths = []
            for position, (value, gradient, stands_for, state) in enumerate(group.weights):
                self.has_masters |= value is not stands_for
                owner = known.get(id(stands_for))
                paths.append(path := f"group{number}.{position}" if owner is None else owner.path)
                if takes_all or (owner is not None and owner.module in recording.selected_modules):
                    self._updated[path] = value
                    if state is not None:
                        states[path] = state
                    if gradient is not None:
                        gradients[path], owners[path] = gradient, id(stands_for)
            body["groups"].append({"settings": plain_settings(group.settings), "parameters": paths})
        options = recording.collector.options
        if recording.inputs and options.wants("forward", "backward"):
            self._read("parameters", self._updated)
            self._read_states(states)
        if options.wants("backward", "forward"):
            self._read("gradients", gradients)
            recording.when_resolved(partial(self._link_gradients, owners))
        if update.grad_scale is not None:
            recording.read_number(update.grad_scale, partial(body["settings"].__setitem__, "grad_scale"))
        if update.overflowed is not None:
            recording.read_number(update.overflowed, lambda flag: body.update({"skipped": True} if flag else {}))

    def end(self, raised: bool = False) -> None:
        recording, record = self._recording, self._record
        if recording.unfinished.pop(self, None) is None:
            return
        if raised:
            record.body["raised"] = True
        elif recording.outputs and recording.collector.options.wants("forward", "backward"):
            self._read("parameters_after", self._updated)
        recording.scope.leave(record.name)
        recording.writer.add_frame(record.name, record.body)

    def entries_of(self, path: str) -> tuple[Entry | None, Entry | None]:
        """A weight before the step and after it."""
        body = self._record.body
        return body.get("parameters", {}).get(path), body.get("parameters_after", {}).get(path)

    def _read_states(self, states: dict[str, Mapping[str, Any]]) -> None:
        """Only their summaries are kept, since Adam's moments are twice the size of the model."""
        if not states:
            return
        values = self._recording.collector.context.values
        entries = self._record.body["optimizer_state"] = {}
        for path, state in states.items():
            for name, tensor in state.items():
                row = f"{self._record.name}.optimizer_state.{path}.{name}"
                entries[f"{path}.{name}"] = values.entry_aside(tensor, row, sketched=False)

    def _read(self, section: str, tensors: dict[str, Any]) -> None:
        for path, tensor in tensors.items():
            entry = self._recording.read_tensor(self._record, None, False, tensor, f"{section}.{path}")
            self._record.body.setdefault(section, {})[path] = entry
            self._record.held.clear()  # a frame is not offered to `Collector.keep`

    def _link_gradients(self, owners: dict[str, int]) -> None:
        """An optimizer gets another object than the backward pass gave, so only equal values show the origin."""
        recording = self._recording
        of_ops = {content_of_entry(entry): entry for entry in recording.op_gradients or ()}
        for path, entry in self._record.body.get("gradients", {}).items():
            earlier = recording.parameter_gradients.get(owners[path]) or of_ops.get(content_of_entry(entry), {})
            is_new = entry.get("origin") == f"{self._record.name}.gradients.{path}"
            if is_new and "origin" in earlier and content_of_entry(earlier) == content_of_entry(entry):
                entry["origin"] = earlier["origin"]


def content_of_entry(entry: Entry) -> Hashable:
    statistics = entry.get("Max"), entry.get("Min"), entry.get("Norm"), entry.get("nonfinite")
    is_finite = type(statistics[2]) is float  # the spelling of NaN and Inf has no hash
    spelt = statistics if is_finite else repr(statistics)
    return entry.get("dtype"), tuple(entry.get("shape", ())), entry.get("fingerprint"), spelt
