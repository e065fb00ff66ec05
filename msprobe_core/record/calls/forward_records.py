"""Forward records: what is noted as a call of a module or an API begins, and as it ends."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from functools import partial
from types import FrameType
from typing import Any

from msprobe_core.dump.entries import Entry, exact_type
from msprobe_core.numerics.dtypes import canonical_dtype, roundoff
from msprobe_core.record.backend import Api, Args, Kwargs, PreHookedCall
from msprobe_core.record.calls.arguments import plain_settings
from msprobe_core.record.calls.margins import margins_of
from msprobe_core.record.calls.module_tree import ModulePath, ModuleTree
from msprobe_core.record.calls.plain_layers import PlainLayer
from msprobe_core.record.calls.stacks import Stack, Stacks
from msprobe_core.record.calls.weight_owners import WeightOwners
from msprobe_core.record.collectors import LiveRecord
from msprobe_core.record.gradients.backward_records import BackwardRecords, ParameterHooks
from msprobe_core.record.gradients.graph_hooks import GradientWatch, NamedTensors
from msprobe_core.record.step import StepRecording
from msprobe_core.record.values.encoder import Encoder, OnTensor
from msprobe_core.record.values.nested import are_several


class OpenCall(LiveRecord):
    """A forward call that has begun."""

    __slots__ = (
        "frame",
        "given",
        "ids_shape",
        "is_frame",
        "layer",
        "listed",
        "parent",
        "path",
        "place",
        "pre_hook",
        "selected",
        "stack",
        "watch",
    )

    frame: FrameType | None
    """While the calls inside it are recorded, the frame that runs it."""
    stack: Stack | None
    watch: GradientWatch | None
    layer: PlainLayer | None
    """For a plain module, and for the ops inside it."""
    given: NamedTensors
    """Its tensor arguments, if it is an op with a layer."""
    place: ModulePath
    """Only of a module, like `pre_hook`."""
    ids_shape: tuple[int, ...] | None
    """Of a module with weights, the shape of its first tensor if that holds integers."""
    pre_hook: Any
    """The handle of the hook that is to read its parameters."""
    parent: str | None
    """Its parent in construct.json."""
    path: str
    listed: bool
    selected: bool
    """Whether its tensors are recorded."""
    is_frame: bool


class ForwardRecords:
    """Its methods run under the recording's guard. `calls` are those open on this thread, outermost first."""

    def __init__(self, recording: StepRecording, tree: ModuleTree, stacks: Stacks | None) -> None:
        config = recording.collector.context.config
        self._recording = recording
        self._tree = tree
        self._stacks = stacks
        self._hooks = recording.hooks
        self._scope = recording.scope
        self._is_filtered = not recording.scope.selects_all
        self._autograd = recording.hooks.autograd if config.options.wants("backward", "forward") else None
        self._values = recording.collector.context.values
        self._encoder = recording.encoder
        self._operator_encoder = Encoder(recording.hooks.tensors, for_operators=True)
        self._level = level = recording.level
        self._modules = level.reads_modules
        self._shares_readings = self._modules and level.lists_ops and config.extra_info and not self._is_filtered
        self._forward = config.options.wants("forward", "backward")
        self._inputs = self._forward and recording.inputs
        self._outputs = self._forward and recording.outputs
        self.parameters = ParameterHooks(recording, self._autograd if recording.collector.wants_data else None)
        self.is_evaluating = False
        self._known_modules = 0
        self._owners = WeightOwners(recording.hooks, ())
        self._note_vocabulary()

    def begin_module(
        self,
        place: ModulePath,
        is_dumped: bool,
        func: Any,
        args: Args,
        kwargs: Kwargs,
        calls: list[OpenCall],
        frame: FrameType,
    ) -> OpenCall:
        """`is_dumped` has it recorded at any level."""
        hooks, module = self._hooks, place.module()
        name = f"{place.label}.forward.{next(self._recording.counts[place.label])}"
        call = self._open(name, None, place.path, calls[-1] if calls else None, frame)
        call.place, call.pre_hook = place, None
        call.selected = call.selected and (self._modules or is_dumped)
        call.is_extra = not (self._level.lists_modules or is_dumped)
        self._recording.has_calls = True
        parameters = hooks.parameters(module)
        if place.is_root:
            self._note_vocabulary()
        call.ids_shape = self._ids_shape(args, kwargs) if parameters else None
        if call.ids_shape is not None:
            self._values.vocabulary.note_lookup(call.ids_shape, parameters)
        is_container_root = place.is_root and not parameters and any(True for _ in hooks.children(module))
        call.is_frame = is_container_root or call.is_extra or not call.selected
        call.body["settings"] = plain_settings(hooks.settings(module))
        given, buffers = self._read_inputs(call, args, kwargs), hooks.buffers(module)
        if call.selected:
            if isinstance(func, PreHookedCall):
                call.pre_hook = func.register_pre_hook(partial(self._after_pre_hooks, call, threading.get_ident()))
            elif parameters:
                self._read_parameters(call, parameters)
            if buffers and self._inputs:
                call.body["buffers"] = self._read_state(call, buffers, "buffers")
        if self._shares_readings and hooks.is_plain(module):
            call.layer = PlainLayer(self._values, given, (*parameters.values(), *buffers.values()))
        return call

    def leaves_out(self, api: Api, calls: list[OpenCall]) -> bool:
        """At level L0, the frame of a module or of an optimizer's step stands for the ops inside it.

        They are still counted, so that an op has one name at every level.
        """
        if self._level.lists_ops or api.at_every_level:
            return False
        is_inside = bool(calls) and _has_module(calls)
        if is_inside or self._recording.thread.region == "optimizer" or not self._level.has_extra_frames:
            self._recording.count(api.facts.label)
            return True
        return False

    def begin_api(self, api: Api, args: Args, kwargs: Kwargs, calls: list[OpenCall], frame: FrameType) -> OpenCall:
        recording, facts = self._recording, api.facts
        name = f"{facts.label}.{next(recording.counts[facts.label])}.forward"
        if calls:
            outer = calls[-1]
            call = self._open(name, api, outer.path, outer, frame)
            layer = outer.layer if outer.api is None else None
            # A plain layer's op is sketched only because the layer shares its readings.
            call.sketched = layer is not None or facts.communicates or not _has_module(calls)
        else:
            call, layer = self._open(name, api, recording.thread.backward_of, None, frame), None
            call.sketched = True
        if self._level.lists_ops or api.at_every_level:
            recording.has_calls = True
        else:
            call.is_extra = call.is_frame = True
        if self._is_filtered:
            call.selected = call.selected and self._scope.is_risky(api)
        read = () if layer is None else layer.begin_op()
        if layer is not None and call.stack is not None and call.stack.is_direct and not api.container:
            call.layer, call.given = layer, self._values.without_rereading(read, self._read_inputs, call, args, kwargs)
        else:
            self._read_inputs(call, args, kwargs)
        if call.selected:
            if api.arg_names:
                call.body["arg_names"] = api.arg_names[: len(args)]
            if api.defaults:
                call.body["defaults"] = api.defaults
            if facts.chooses and self._inputs and (margins := margins_of(self._hooks, api, args, kwargs)) is not None:
                call.body["margins"] = margins
            if call.layer is None and calls and (weights := self._owners.borrowed(args, call.path)):
                call.body["weights"] = weights
        return call

    def end_api(self, call: OpenCall, api: Api, output: Any) -> None:
        found, watch = self._read_outputs(call, output, not api.container), call.watch
        if watch is not None:
            records = BackwardRecords(self._recording, call, call.parent, call.path)
            watch.attach(found, records, in_node_order=True)
            records.gradient_of = watch.outputs, watch.inputs
        if call.layer is not None:
            call.layer.end_op(call.given, found, watch)
        if call.selected or api.container:
            self._write(call)

    def end_module(self, call: OpenCall, output: Any) -> None:
        layer, watch = call.layer, call.watch
        if layer is None:
            found = self._read_outputs(call, output, False)
        else:
            found = self._values.without_rereading(layer.results, self._read_outputs, call, output, False)
        if "buffers" in call.body:
            self._read_changed_buffers(call)
        if watch is not None:
            records = BackwardRecords(self._recording, call, call.parent, call.path, call.is_frame and call.selected)
            if layer is None or not layer.share_watch(found, records):
                watch.attach(found, records)
                records.gradient_of = watch.outputs, watch.inputs
        self._write(call)
        if call.place.is_root and watch is not None and not self._is_filtered and self._modules:
            self.parameters.watch_remaining(list(self._tree.places.values()), not self._level.lists_modules)
        self._recording.checkpoint()

    def note_product(self, output: Any, calls: list[OpenCall]) -> None:
        """The dtype that a product returns is the one that the code around it really computes in."""
        if isinstance(output, self._hooks.tensors.type):
            self.note_precision(canonical_dtype(self._hooks.tensors.describe(output)["dtype"]), calls)

    def note_precision(self, dtype: str, calls: list[OpenCall]) -> None:
        """For the innermost module, and the custom functions that are open inside it."""
        for call in reversed(calls):
            if roundoff(dtype) > roundoff(call.body.get("computes_in", "float32")):
                call.body["computes_in"] = dtype
            if call.api is None:
                break

    def end_raised(self, call: OpenCall) -> None:
        """A module raised. Its frame stays, so that the calls inside it keep their parent."""
        if "is_recompute" not in call.body:  # checkpointing ends a recomputation early with an exception
            call.body["raised"] = True
        self._scope.leave(call.name)
        self._recording.writer.add_frame(call.name, call.body)

    def _open(self, name: str, api: Api | None, path: str, outer: OpenCall | None, frame: FrameType) -> OpenCall:
        body: Entry = {"module": path, "parent": outer and outer.name}
        call = OpenCall(name, body, api)
        call.path, call.is_frame = path, False
        call.watch = call.stack = call.layer = call.frame = None
        call.listed = call.selected = True
        if outer is not None:
            call.parent = outer.parent if outer.is_frame or not outer.selected else outer.name
        else:
            call.parent = None if api is None else self._recording.thread.region
            if call.parent:
                body["region"] = call.parent
        if self._is_filtered:
            call.listed = self._scope.is_listed(name) or (self._modules and outer is not None and outer.listed)
            call.selected = self._scope.enter(name) and call.listed
            if call.selected:
                self._recording.selected_modules.add(path)
        if self._stacks is not None:
            around = (None, None) if outer is None else (outer.stack, outer.frame)
            call.stack = stack = self._stacks.capture(frame, *around)
            body["source"] = stack.source
        autograd = self._hooks.autograd
        if autograd is not None and autograd.in_backward():
            recomputed = api is None or (outer is not None and "is_recompute" in outer.body) or autograd.mark()
            body["is_recompute" if recomputed else "in_backward"] = True
        return call

    def _read_inputs(self, call: OpenCall, args: Args, kwargs: Kwargs) -> NamedTensors:
        """Record the arguments and note their edges. Returns their tensors, if the call is selected or watched."""
        found: NamedTensors = []
        # A range that ends in the backward pass may hold the gradients of a call that is itself outside it.
        if not (call.selected or (call.listed and (call.api or self._modules) and self._scope.reaches_backward)):
            return found
        wanted = call.selected and self._inputs
        on_tensor = self._recording.reader(call, found, wanted)
        if wanted and call.api is not None and call.api.receives:
            on_tensor = self._skipping_buffers(call.api, on_tensor)
        is_operator = call.api is not None and not call.api.facts.takes_data
        encoder = self._operator_encoder if is_operator else self._encoder
        encoded_args = encoder.encode_sequence(args, "input", on_tensor)
        encoded_kwargs = encoder.encode_items(kwargs, "kwargs", on_tensor) if kwargs else {}
        if wanted:
            call.body["input_args"], call.body["input_kwargs"] = encoded_args, encoded_kwargs
        if self._autograd is not None and (mark := self._autograd.mark()) is not None:
            call.watch = GradientWatch(self._autograd, mark, found)
        return found

    def _note_vocabulary(self) -> None:
        """Before any weight of a model is read."""
        places = list(self._tree.places.values())
        if len(places) != self._known_modules:
            self._known_modules, self._owners = len(places), WeightOwners(self._hooks, places)
            modules = [module for place in places if (module := place.module()) is not None]
            self._values.vocabulary.note_model((module, self._hooks.parameters(module)) for module in modules)

    def _ids_shape(self, args: Args, kwargs: Kwargs) -> tuple[int, ...] | None:
        tensors = self._hooks.tensors
        for given in (*args, *kwargs.values()):
            if isinstance(given, tensors.type):
                described = tensors.describe(given)
                return tuple(described["shape"]) if exact_type(described["dtype"]) is int else None
        return None

    def _skipping_buffers(self, api: Api, on_tensor: OnTensor) -> OnTensor:
        positions = {f"input.{at}" for at, name in enumerate(api.arg_names) if name in api.receives}
        buffers = tuple(f"{path}." for path in (*positions, *(f"kwargs.{name}" for name in api.receives)))
        blank = self._values.without_values
        return lambda tensor, path: blank(tensor) if f"{path}.".startswith(buffers) else on_tensor(tensor, path)

    def _after_pre_hooks(self, call: OpenCall, thread: int, module: Any, *_: Any) -> None:
        # Replicas and threads share a module's hooks.
        if module is call.place.module() and thread == threading.get_ident():
            call.pre_hook.remove()
            self._recording.guarded(lambda: self._read_parameters(call, self._hooks.parameters(module)))

    def _read_parameters(self, call: OpenCall, parameters: Mapping[str, Any]) -> None:
        if parameters:
            if call.ids_shape is not None:  # a hook may only now have gathered the table from its shards
                self._values.vocabulary.note_lookup(call.ids_shape, parameters)
            if self._inputs:
                call.body["parameters"] = self._read_state(call, parameters, "parameters")
            self.parameters.watch(call.place, parameters, call.is_extra)

    def _read_state(self, call: OpenCall, tensors: Mapping[str, Any], section: str) -> Entry:
        return self._encoder.encode_items(tensors, section, self._recording.reader(call, None, True))

    def _read_outputs(self, call: OpenCall, output: Any, produced: bool) -> NamedTensors:
        """The call has ended. Returns the tensors that it gave, if they are recorded or watched."""
        if self._is_filtered:
            self._scope.leave(call.name)
        if self.is_evaluating:
            call.body["is_evaluation"] = True
        found: NamedTensors = []
        wanted = call.selected and self._outputs
        if wanted or call.watch is not None:
            outputs = output if are_several(output) else (output,)
            on_tensor = self._recording.reader(call, found, wanted, produced)
            encoded = self._encoder.encode_sequence(outputs, "output", on_tensor)
            if wanted:
                call.body["output"] = encoded
        return found

    def _read_changed_buffers(self, call: OpenCall) -> None:
        before = call.body["buffers"]
        after = self._read_state(call, self._hooks.buffers(call.place.module()), "buffers_after")

        def keep_changed() -> None:
            changed = {
                name: now for name, now in after.items() if now.get("origin") != before.get(name, {}).get("origin")
            }
            if changed:
                call.body["buffers_after"] = changed

        self._values.when_resolved(keep_changed)

    def _write(self, call: OpenCall) -> None:
        recording, is_record = self._recording, call.selected and not call.is_frame
        if is_record and self._forward:
            recording.emit(call, call.parent)
        else:
            recording.writer.add_frame(call.name, call.body)
        if is_record and call.stack is not None:
            recording.writer.add_stack(call.name, call.stack.number, call.stack.frames)


def _has_module(calls: list[OpenCall]) -> bool:
    return calls[0].api is None or any(call.api is None for call in calls)
