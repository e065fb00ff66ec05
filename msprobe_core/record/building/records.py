"""The records of one step, made of the arrays that are handed over."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from msprobe_core.dump.entries import Entry, encodable
from msprobe_core.dump.names import UNKNOWN_CLASS, other_direction
from msprobe_core.dump.schema import Content
from msprobe_core.errors import MsprobeError
from msprobe_core.record.backend import Api
from msprobe_core.record.building.dataflow import ArrayOrigins
from msprobe_core.record.building.quantised import quantised_keys
from msprobe_core.record.calls.arguments import plain_settings
from msprobe_core.record.calls.margins import margins_of
from msprobe_core.record.collectors import LiveRecord
from msprobe_core.record.quantised.described import read_effective_weight
from msprobe_core.record.step import StepRecording
from msprobe_core.record.values.nested import are_several

Named = Mapping[str, Any]
_WEIGHTS = ("parameters", "buffers", "buffers_after", "parameters_after")


@dataclass(eq=False)
class AddedCall:
    """What `add_gradients` takes. It holds none of the call's arrays."""

    record: LiveRecord
    path: str | None
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    """Of its arrays, by their paths in the record, such as `input.0`."""
    origins: set[str] = field(default_factory=set)
    """Those of its arrays, and of the arrays of the calls inside it."""
    has_gradients: bool = False

    @property
    def name(self) -> str:
        """That of its record, which a cause has as `record`."""
        return self.record.name

    def lies_in(self, module: str) -> bool:
        if self.path is None:
            return False
        if self.path == module:
            return self.record.api is not None
        return not module or self.path.startswith(f"{module}.")


class BuiltStep:
    """The records stay in memory until the step ends, since a call's parent is added after it."""

    def __init__(self, recording: StepRecording, has_inner_ops: bool) -> None:
        self._has_inner_ops = has_inner_ops
        self._recording, self._writer = recording, recording.writer
        self._origins = ArrayOrigins()
        self._outermost: list[AddedCall] = []
        self._has_op_gradients = False
        self._writer.header.update(level="L0", holds=[])

    def add_forward(
        self,
        path: str | None,
        op: str,
        is_module: bool,
        inputs: Any,
        outputs: Any,
        state: dict[str, Named],
        body: Entry,
    ) -> AddedCall:
        """`state` has the parameters and the buffers, and `body` what the record says besides its arrays."""
        path = path and encodable(path)
        body = {"module": path or "", "parent": None, **body, "settings": _plain(body["settings"])}
        call = AddedCall(self._forward_record(path, op, is_module, body), path)
        inside = self._adopt(call) if is_module else []
        if isinstance(inputs, Mapping):
            body["arg_names"], inputs = list(map(str, inputs)), list(inputs.values())
        inputs = _several(inputs)
        for given in inputs:
            if np.dtype(getattr(given, "dtype", float)).kind in "iu":
                self._recording.collector.context.values.vocabulary.note_lookup(given.shape, state["parameters"])
        body["input_args"], body["input_kwargs"] = self._encode(call, "input", inputs), {}
        after = state.pop("buffers_after", None)
        body.update((section, self._encode(call, section, arrays)) for section, arrays in state.items() if arrays)
        body["output"] = self._encode(call, "output", _several(outputs), call.origins if is_module else ())
        if after:
            body["buffers_after"] = self._encode(call, "buffers_after", after, ())
        if (quantiser := body.pop("quantiser", None)) is not None:
            read = partial(read_effective_weight, self._recording, call.record)
            body.update(quantised_keys(quantiser, inputs[0], _several(outputs)[0], state["parameters"], read))
        if (api := call.record.api) and (margins := margins_of(self._recording.hooks, api, inputs, body["settings"])):
            body["margins"] = margins
        if (inside and not path and not state["parameters"]) or not (is_module or self._has_inner_ops):
            self._writer.add_frame(call.record.name, body)
        else:
            self._writer.add(call.record.name, body)
            for inner in inside:
                self._writer.add_structure(inner.record.name, call.record.name)
        self._outermost.append(call)
        return call

    def add_backward(self, call: AddedCall, outputs: Any, inputs: Any) -> None:
        if call.has_gradients:
            raise MsprobeError(f"{call.record.name} has its gradients already. Add those of one backward pass.")
        if isinstance(inputs, Mapping):
            names = call.record.body.get("arg_names", [])
            if unknown := inputs.keys() - names:
                raise MsprobeError(f"{call.record.name} has no input named {min(unknown)!r}. Give them by position.")
            inputs = [inputs.get(name) for name in names]
        incoming = self._gradients(call, "output", _several(outputs))
        outgoing = self._gradients(call, "input", _several(inputs))
        if not (incoming or outgoing):
            return
        body: Entry = {"forward": call.record.name, "gradient_of": {"input": [*incoming], "output": [*outgoing]}}
        backward = AddedCall(
            LiveRecord(other_direction(call.record.name, "backward"), body, call.record.api), call.path
        )
        backward.record.sketched, call.has_gradients = call.record.sketched, True
        body["input"] = self._encode(backward, "input", [*incoming.values()])
        body["output"] = self._encode(backward, "output", [*outgoing.values()], () if call.record.api else None)
        self._writer.add(backward.record.name, body)
        self._has_op_gradients |= call.record.api is not None
        self._holds("gradients_of_modules_only", is_held=not self._has_op_gradients)

    def add_parameter_gradients(self, call: AddedCall, gradients: Named) -> None:
        if call.record.api is not None:
            raise MsprobeError(
                f"{call.record.name} is an op. Add the gradients of weights to the call of their module."
            )
        label = f"{call.record.name.rpartition('.forward')[0]}.parameters_grad"
        added = AddedCall(LiveRecord(f"{label}.{self._recording.count(label)}", {}), call.path)
        for path, gradient in self._gradients(call, "parameters", gradients).items():
            name = path.partition(".")[2]
            added.record.body[name] = [self._read(added, gradient, name, None)]
        self._writer.add(added.record.name, added.record.body)
        self._holds("gradients_of_modules_only", is_held=not self._has_op_gradients)

    def add_update(self, optimizer: str, sections: dict[str, Named], settings: Named, source: str) -> None:
        label, settings = f"Optimizer.{optimizer}.step", _plain(settings)
        groups = [{"settings": settings, "parameters": [*sections["parameters"]]}]
        body = {"settings": settings, "source": source, "groups": groups}
        update = AddedCall(LiveRecord(f"{label}.{self._recording.count(label)}", body), None)
        body.update((section, self._encode(update, section, arrays)) for section, arrays in sections.items())
        self._writer.add_frame(update.record.name, body)

    def add_doubt(self, message: str, remedy: str) -> None:
        self._recording.has_calls = True
        doubts = self._writer.header.setdefault("doubts", [])
        if [message, remedy] not in doubts:
            doubts.append([message, remedy])

    def note_chosen_outputs(self) -> None:
        self._holds("chosen_outputs")

    def _forward_record(self, path: str | None, op: str, is_module: bool, body: Entry) -> LiveRecord:
        self._recording.has_calls = True
        if is_module:
            self._holds("modules")
            label = ".".join(filter(None, ("Module", path, op.rpartition(".")[2] or UNKNOWN_CLASS)))
            return LiveRecord(f"{label}.forward.{self._recording.count(label)}", body)
        self._holds("outer_ops")
        if self._has_inner_ops:
            self._holds("inner_ops")
            self._writer.header["level"] = "mix"
        api = Api("Op", op)
        record = LiveRecord(f"{api.facts.label}.{self._recording.count(api.facts.label)}.forward", body, api)
        record.sketched = not path
        return record

    def _holds(self, *contents: Content, is_held: bool = True) -> None:
        held = set(self._writer.header["holds"])
        self._writer.header["holds"] = sorted(held.union(contents) if is_held else held.difference(contents))

    def _adopt(self, module: AddedCall) -> list[AddedCall]:
        """The calls inside a module are those below its path that no other call has taken."""
        path = module.path or ""
        inside = [call for call in self._outermost if call.lies_in(path)]
        self._outermost = [call for call in self._outermost if not call.lies_in(path)]
        for call in inside:
            call.record.body["parent"] = module.record.name
            module.origins |= call.origins
        return inside

    def _gradients(self, call: AddedCall, section: str, given: Sequence[Any] | Named) -> dict[str, Any]:
        """By the paths of the call's arrays that they belong to."""
        found: dict[str, Any] = {}
        self._walk(given, section, lambda gradient, path: found.update({path: gradient}))
        for path, gradient in found.items():
            if call.shapes.get(path) != np.shape(gradient):
                raise MsprobeError(
                    f"{call.record.name} has no {path} of shape {np.shape(gradient)}. Give each gradient in the place"
                    " and the shape of its array, and None where there is none."
                )
        return found

    def _encode(
        self, call: AddedCall, section: str, given: Sequence[Any] | Named, among: Container[str] | None = None
    ) -> Any:
        return self._walk(given, section, lambda array, path: self._read(call, array, path, among))

    def _walk(self, given: Sequence[Any] | Named, section: str, on_array: Any) -> Any:
        if isinstance(given, Mapping):
            return self._recording.encoder.encode_items(given, section, on_array)
        return self._recording.encoder.encode_sequence(given, section, on_array)

    def _read(self, call: AddedCall, given: Any, path: str, among: Container[str] | None) -> Entry:
        row = f"{call.record.name}.{path}"
        try:
            array = np.asarray(given)
            origin = self._origins.origin(given, array, row, path.partition(".")[0] in _WEIGHTS, among)
        except Exception as error:  # the runtime's own conversion may fail in any way
            self._recording.report_failure(row, error)
            return {"type": "opaque", "value": type(given).__qualname__}
        call.shapes[path] = array.shape
        call.origins.add(origin)
        return {**self._recording.read_tensor(call.record, None, False, array, path), "origin": origin}


def _several(given: Any) -> tuple[Any, ...]:
    return tuple(given) if isinstance(given, list) or are_several(given) else (given,)


def _plain(settings: Named) -> dict[str, Any]:
    """A runtime's settings are often NumPy's numbers. An epsilon in float32 is stored as 1e-05, as it is printed."""
    converted = dict(settings)
    for name, value in settings.items():
        if isinstance(value, np.floating):
            converted[name] = float(str(value))
        elif isinstance(value, np.generic | np.ndarray):
            converted[name] = value.tolist()
    return plain_settings(converted)
