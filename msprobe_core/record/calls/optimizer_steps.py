"""The frame of an optimizer's step: each weight before and after it, and the gradient that the optimizer was given."""

from collections.abc import Hashable
from functools import partial
from typing import Any

from msprobe_core.dump.entries import Entry
from msprobe_core.record.calls.arguments import plain_settings
from msprobe_core.record.calls.module_tree import ModuleTree
from msprobe_core.record.collectors import Record
from msprobe_core.record.step import StepRecording


class OptimizerStep:
    def __init__(self, recording: StepRecording, tree: ModuleTree, optimizer: Any, source: str | None) -> None:
        """Under a filter, only the weights of selected modules are recorded, unless it selects the step itself."""
        label = f"Optimizer.{type(optimizer).__name__}.step"
        body = {"settings": plain_settings(recording.hooks.settings(optimizer))}
        self._record = Record(f"{label}.{recording.count(label)}", body | ({"source": source} if source else {}))
        self._recording, self._tree, self._optimizer = recording, tree, optimizer
        self._updated: dict[str, Any] = {}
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
        body["groups"], gradients, owners = [], {}, {}
        for number, group in enumerate(update.groups):
            paths = []
            for position, (value, gradient, stands_for) in enumerate(group.weights):
                owner = known.get(id(stands_for))
                paths.append(path := f"group{number}.{position}" if owner is None else owner.path)
                if takes_all or (owner is not None and owner.module in recording.selected_modules):
                    self._updated[path] = value
                    if gradient is not None:
                        gradients[path], owners[path] = gradient, id(stands_for)
            body["groups"].append({"settings": plain_settings(group.settings), "parameters": paths})
        options = recording.collector.options
        if recording.inputs and options.wants("forward", "backward"):
            self._read("parameters", self._updated)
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

    def _read(self, section: str, tensors: dict[str, Any]) -> None:
        for path, tensor in tensors.items():
            entry = self._recording.read_tensor(self._record, None, False, tensor, f"{section}.{path}")
            self._record.body.setdefault(section, {})[path] = entry
            self._record.held.clear()  # a frame is not offered to `Collector.keep`

    def _link_gradients(self, owners: dict[str, int]) -> None:
        """An optimizer gets another object than the backward pass gave, so only equal values show the origin."""
        recording = self._recording
        of_ops = {_content(entry): entry for entry in recording.op_gradients or ()}
        for path, entry in self._record.body.get("gradients", {}).items():
            earlier = recording.parameter_gradients.get(owners[path]) or of_ops.get(_content(entry), {})
            is_new = entry.get("origin") == f"{self._record.name}.gradients.{path}"
            if is_new and "origin" in earlier and _content(earlier) == _content(entry):
                entry["origin"] = earlier["origin"]


def _content(entry: Entry) -> Hashable:
    return repr([entry.get(key) for key in ("dtype", "shape", "Max", "Min", "Norm", "fingerprint", "nonfinite")])
