"""The observer that turns a framework's calls into forward records, and has their gradients watched."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from types import FrameType
from typing import Any

from msprobe_core.dump.entries import Entry
from msprobe_core.record.backend import Api, Args, Kwargs, PassiveObserver, PreHookedCall
from msprobe_core.record.calls.arguments import plain_settings
from msprobe_core.record.calls.margins import margins_of
from msprobe_core.record.calls.module_tree import ModulePath, ModuleTree
from msprobe_core.record.calls.optimizer_steps import OptimizerStep
from msprobe_core.record.calls.plain_layers import PlainLayer
from msprobe_core.record.calls.stacks import Stack, Stacks
from msprobe_core.record.collectors import Record
from msprobe_core.record.gradients.backward_records import BackwardRecords, ParameterHooks
from msprobe_core.record.gradients.graph_hooks import GradientWatch, NamedTensors
from msprobe_core.record.step import StepRecording
from msprobe_core.record.values.encoder import OnTensor


class _OpenCall(Record):
    """A forward call that has begun."""

    __slots__ = (
        "frame",
        "given",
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
    stack: Stack | None
    watch: GradientWatch | None
    place: ModulePath | None
    layer: PlainLayer | None
    """For a plain module, and for the ops inside it."""
    pre_hook: Any
    """The handle of the hook that is to read its parameters."""
    given: NamedTensors
    """Its tensor arguments, if it has a layer."""
    parent: str | None
    """Its parent in construct.json."""
    path: str
    listed: bool
    selected: bool
    """Whether its tensors are recorded."""
    is_frame: bool


class CallObserver(PassiveObserver):
    def __init__(self, recording: StepRecording, tree: ModuleTree, stacks: Stacks, finds_models: bool) -> None:
        config = recording.collector.context.config
        self._recording = recording
        self._tree = tree
        self._stacks = stacks if config.extra_info else None
        self._finds_models = finds_models
        self._hooks = recording.hooks
        self._autograd = recording.hooks.autograd if config.options.wants("backward", "forward") else None
        self._values = recording.collector.context.values
        self._modules = config.level != "L1"
        self._shares_readings = config.level == "mix" and config.extra_info and recording.scope.selects_all
        self._forward = config.options.wants("forward", "backward")
        self._inputs = self._forward and recording.inputs
        self._outputs = self._forward and recording.outputs
        self._parameters = ParameterHooks(recording, self._autograd if recording.collector.wants_data else None)
        self._optimizer_step: OptimizerStep | None = None
        self.is_evaluating = False
        self.model_calls = 0
        """How many times the outermost module has been called."""
        self.token_range: range | None = None
        """Which of those calls are recorded; None for all, and for what runs between them."""
        self.dumped_module: ModulePath | None = None
        """The module given to `module_dump`: it is recorded at any level, and meanwhile no API is."""

    def add_model(self, model: Any) -> None:
        self._tree.add_model(model)

    def begin_pass(self, is_evaluation: bool) -> None:
        """Say whether the calls from here on only evaluate a model that the program trains."""
        header = self._recording.writer.header
        self.is_evaluating, header["evaluation"] = is_evaluation, is_evaluation and header.get("evaluation", True)

    def detach(self) -> None:
        self._parameters.remove()

    def call_module(self, module: Any, func: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        recording = self._recording
        thread = recording.thread
        if recording.guard.thread.busy:
            return func(*args, **kwargs)
        call = recording.guarded(self._begin_module, module, func, args, kwargs, sys._getframe(1))
        if call is None:
            return func(*args, **kwargs)
        thread.calls.append(call)
        try:
            output = func(*args, **kwargs)
        except BaseException:
            recording.guarded(self._end_raised, call)
            raise
        finally:
            thread.calls.pop()
            call.frame = None
            if call.pre_hook is not None:
                call.pre_hook.remove()
        recording.guarded(self._end, call, output)
        return output

    def call_api(
        self,
        api: Api,
        func: Callable[..., Any],
        args: Args,
        kwargs: Kwargs,
        written: tuple[Args, Kwargs] | None = None,
    ) -> Any:
        call, output = self._run_api(api, func, args, kwargs, written or (args, kwargs))
        if call is not None:
            result = args[0] if api.in_place and output is None and args else output
            self._recording.guarded(self._end, call, result)
        return output

    def call_collective(
        self, api: Api, func: Callable[..., Any], args: Args, kwargs: Kwargs, notes: Entry
    ) -> tuple[Any, Callable[[Any], None]]:
        call, result = self._run_api(api, func, args, kwargs, (args, kwargs))
        unfinished = self._recording.unfinished

        def finish(output: Any) -> None:
            if unfinished.pop(call, None) is not None:
                self._recording.guarded(self._end, call, output)

        if call is not None:
            call.body.update(notes)
            unfinished[call] = partial(finish, ())
        return result, finish

    @contextmanager
    def optimizer_step(self, optimizer: Any) -> Iterator[None]:
        recording, step = self._recording, None
        if recording.thread.region != "optimizer":  # not again for one that another optimizer wraps
            step = self._optimizer_step = recording.guarded(self._begin_optimizer, optimizer, sys._getframe(2))
        raised = True
        try:
            with self.region("optimizer"):
                yield
            raised = False
        finally:
            if step is not None:
                self._optimizer_step = None
                recording.guarded(step.end, raised)

    @contextmanager
    def optimizer_closure(self) -> Iterator[None]:
        with self.region(None):
            yield
        if self._optimizer_step is not None:
            self._recording.guarded(self._optimizer_step.read_inputs)

    def loss_scaled(self, scale: Any) -> None:
        recording = self._recording
        recording.guarded(recording.read_number, scale, partial(recording.writer.header.__setitem__, "loss_scale"))

    @contextmanager
    def region(self, name: str | None) -> Iterator[None]:
        thread = self._recording.thread
        outer, thread.region = thread.region, name
        try:
            yield
        finally:
            thread.region = outer

    def _run_api(
        self, api: Api, func: Callable[..., Any], args: Args, kwargs: Kwargs, written: tuple[Args, Kwargs]
    ) -> tuple[_OpenCall | None, Any]:
        recording = self._recording
        thread, flag = recording.thread, recording.guard.thread
        if flag.busy:
            return None, func(*args, **kwargs)
        call = recording.guarded(self._begin_api, api, *written, sys._getframe(2))
        if call is not None and api.container:
            thread.calls.append(call)
            try:
                return call, func(*args, **kwargs)
            finally:
                thread.calls.pop()
                call.frame = None
        flag.busy = not api.container
        try:
            if call is not None and call.selected:
                return call, recording.collector.run(call, func, args, kwargs)
            return call, func(*args, **kwargs)
        finally:
            flag.busy = False

    def _begin_optimizer(self, optimizer: Any, frame: FrameType) -> OptimizerStep:
        source = None if self._stacks is None else self._stacks.capture(frame, None, None).source
        return OptimizerStep(self._recording, self._tree, optimizer, source)

    def _begin_module(self, module: Any, func: Any, args: Args, kwargs: Kwargs, frame: FrameType) -> _OpenCall | None:
        recording = self._recording
        calls = recording.thread.calls
        outermost = not calls or (calls[0].api is not None and all(call.api is not None for call in calls))
        if self._finds_models and outermost and id(module) not in self._tree.places:
            self._tree.add_found(module, frame)
        is_dumped = self.dumped_module is not None and self.dumped_module.module() is module
        place = self.dumped_module if is_dumped else self._tree.places.get(id(module))
        if place is None or recording.collector.finished:
            return None
        if outermost and place.is_root:
            self.model_calls += 1
        if self.token_range is not None and max(self.model_calls - 1, 0) not in self.token_range:
            return None
        call = self._open(f"{place.label}.forward.{recording.count(place.label)}", None, place.path, frame)
        call.place = place
        call.selected = call.selected and (self._modules or is_dumped)
        parameters = self._hooks.parameters(module)
        is_container_root = place.is_root and not parameters and any(True for _ in self._hooks.children(module))
        call.is_frame = is_container_root or not call.selected
        call.body["settings"] = plain_settings(self._hooks.settings(module))
        given, buffers = self._read_inputs(call, args, kwargs), self._hooks.buffers(module)
        if call.selected and isinstance(func, PreHookedCall):
            call.pre_hook = func.register_pre_hook(partial(self._after_pre_hooks, call, place, threading.get_ident()))
        elif call.selected and parameters:
            self._read_parameters(call, place, parameters)
        if call.selected and self._inputs and buffers:
            on_tensor = recording.reader(call, None, True)
            call.body["buffers"] = recording.encoder.encode_items(buffers, "buffers", on_tensor)
        if self._shares_readings and self._hooks.is_plain(module):
            call.layer = PlainLayer(self._values, given, (*parameters.values(), *buffers.values()))
        return call

    def _after_pre_hooks(self, call: _OpenCall, place: ModulePath, thread: int, module: Any, *_: Any) -> None:
        if module is place.module() and thread == threading.get_ident():  # replicas and threads share a module's hooks
            call.pre_hook.remove()
            self._recording.guarded(lambda: self._read_parameters(call, place, self._hooks.parameters(module)))

    def _read_parameters(self, call: _OpenCall, place: ModulePath, parameters: Mapping[str, Any]) -> None:
        if parameters and self._inputs:
            on_tensor = self._recording.reader(call, None, True)
            call.body["parameters"] = self._recording.encoder.encode_items(parameters, "parameters", on_tensor)
        if parameters:
            self._parameters.watch(place, parameters)

    def _begin_api(self, api: Api, args: Args, kwargs: Kwargs, frame: FrameType) -> _OpenCall | None:
        recording = self._recording
        calls = recording.thread.calls
        if recording.collector.finished or self.dumped_module or (self.token_range is not None and not calls):
            return None
        layer = calls[-1].layer if calls and calls[-1].api is None else None
        read = layer.begin_op() if layer is not None else ()
        label = f"{api.prefix}.{api.name}"
        path = calls[-1].path if calls else recording.thread.backward_of
        call = self._open(f"{label}.{recording.count(label)}.forward", api, path, frame)
        if not api.container:
            call.frame = None
        # A plain layer's op is sketched only because the layer shares its readings.
        call.sketched = layer is not None or api.prefix.endswith("Distributed") or all(outer.api for outer in calls)
        if not recording.scope.selects_all:
            call.selected = call.selected and recording.scope.is_risky(api)
        if layer is not None and call.stack is not None and call.stack.is_direct and not api.container:
            call.layer, call.given = layer, self._values.without_rereading(read, self._read_inputs, call, args, kwargs)
        else:
            self._read_inputs(call, args, kwargs)
        if call.selected:
            if api.arg_names:
                call.body["arg_names"] = api.arg_names[: len(args)]
            if api.defaults:
                call.body["defaults"] = api.defaults
            if self._inputs and (margins := margins_of(self._hooks, api, args, kwargs)) is not None:
                call.body["margins"] = margins
        return call

    def _open(self, name: str, api: Api | None, path: str, frame: FrameType) -> _OpenCall:
        thread, scope = self._recording.thread, self._recording.scope
        outer = thread.calls[-1] if thread.calls else None
        call = _OpenCall(name, {"module": path, "parent": outer and outer.name}, api)
        call.path, call.frame, call.is_frame = path, frame, False
        call.place = call.watch = call.stack = call.layer = call.pre_hook = None
        if outer is None:
            call.parent = thread.region if api is not None else None
            if call.parent:
                call.body["region"] = call.parent
        else:
            call.parent = outer.parent if outer.is_frame or not outer.selected else outer.name
        call.listed = call.selected = True
        if not scope.selects_all:
            call.listed = scope.is_listed(name) or (self._modules and outer is not None and outer.listed)
            call.selected = scope.enter(name) and call.listed
            if call.selected:
                self._recording.selected_modules.add(path)
        if self._stacks is not None:
            call.stack = self._stacks.capture(frame, outer and outer.stack, outer and outer.frame)
            call.body["source"] = call.stack.source
        autograd = self._hooks.autograd
        if autograd is not None and autograd.in_backward():
            recomputed = api is None or (outer is not None and "is_recompute" in outer.body) or autograd.mark()
            call.body["is_recompute" if recomputed else "in_backward"] = True
        return call

    def _read_inputs(self, call: _OpenCall, args: Args, kwargs: Kwargs) -> NamedTensors:
        """Record the arguments and note their edges. Returns their tensors, if the call is selected or watched."""
        recording = self._recording
        # A range that ends in the backward pass may hold the gradients of a call that is itself outside it.
        watched = call.listed and (call.api is not None or self._modules) and recording.scope.reaches_backward
        found: NamedTensors = []
        if not (call.selected or watched):
            return found
        wanted = call.selected and self._inputs
        on_tensor = recording.reader(call, found, wanted)
        if wanted and call.api is not None and call.api.receives:
            on_tensor = self._skipping_buffers(call.api, on_tensor)
        encoded_args = recording.encoder.encode_sequence(args, "input", on_tensor)
        encoded_kwargs = recording.encoder.encode_items(kwargs, "kwargs", on_tensor) if kwargs else {}
        if wanted:
            call.body["input_args"], call.body["input_kwargs"] = encoded_args, encoded_kwargs
        if self._autograd is not None and (mark := self._autograd.mark()) is not None:
            call.watch = GradientWatch(self._autograd, mark, found)
        return found

    def _skipping_buffers(self, api: Api, on_tensor: OnTensor) -> OnTensor:
        positions = {f"input.{at}" for at, name in enumerate(api.arg_names) if name in api.receives}
        buffers = tuple(f"{path}." for path in (*positions, *(f"kwargs.{name}" for name in api.receives)))
        blank = self._values.without_values
        return lambda tensor, path: blank(tensor) if f"{path}.".startswith(buffers) else on_tensor(tensor, path)

    def _end_raised(self, call: _OpenCall) -> None:
        """A module raised. Its frame stays, so that the calls inside it keep their parent."""
        if "is_recompute" not in call.body:  # checkpointing ends a recomputation early with an exception
            call.body["raised"] = True
        self._recording.scope.leave(call.name)
        self._recording.writer.add_frame(call.name, call.body)

    def _end(self, call: _OpenCall, output: Any) -> None:
        recording = self._recording
        recording.scope.leave(call.name)
        if self.is_evaluating:
            call.body["is_evaluation"] = True
        found: NamedTensors = []
        wanted = call.selected and self._outputs
        if wanted or call.watch is not None:
            on_tensor = recording.reader(call, found, wanted, produced=call.api is not None and not call.api.container)
            several = isinstance(output, tuple) and not hasattr(output, "_asdict")
            encode, outputs = recording.encoder.encode_sequence, output if several else (output,)
            if call.layer is None or call.api is not None:
                encoded = encode(outputs, "output", on_tensor)
            else:
                encoded = self._values.without_rereading(call.layer.results, encode, outputs, "output", on_tensor)
            if wanted:
                call.body["output"] = encoded
        if call.place is not None and "buffers" in call.body:
            self._read_changed_buffers(call, call.place.module())
        if call.watch is not None:
            self._watch_gradients(call, call.watch, found)
        if call.layer is not None and call.api is not None:
            call.layer.end_op(call.given, found, call.watch)
        if call.selected and self._forward and not call.is_frame:
            recording.emit(call, call.parent)
        elif call.api is None or call.api.container or call.selected:
            recording.writer.add_frame(call.name, call.body)
        if call.stack is not None and call.selected and not call.is_frame:
            recording.writer.add_stack(call.name, call.stack.number, call.stack.frames)
        if call.place is not None:
            if call.place.is_root and call.watch is not None and recording.scope.selects_all and self._modules:
                self._parameters.watch_remaining(list(self._tree.places.values()))
            recording.checkpoint()

    def _watch_gradients(self, call: _OpenCall, watch: GradientWatch, outputs: NamedTensors) -> None:
        assert self._autograd is not None
        is_frame = call.is_frame and call.selected
        sink = BackwardRecords(self._recording, self._autograd, call.name, call.api, call.parent, is_frame, call.path)
        sink.sketched = call.sketched
        if call.api is not None or call.layer is None or not call.layer.share_watch(outputs, sink):
            watch.attach(outputs, sink, in_node_order=call.api is not None)
            sink.describe(watch.outputs, watch.inputs)

    def _read_changed_buffers(self, call: _OpenCall, module: Any) -> None:
        recording, before = self._recording, call.body["buffers"]
        on_tensor = recording.reader(call, None, True)
        after = recording.encoder.encode_items(self._hooks.buffers(module), "buffers_after", on_tensor)

        def keep_changed() -> None:
            changed = {
                name: now for name, now in after.items() if now.get("origin") != before.get(name, {}).get("origin")
            }
            if changed:
                call.body["buffers_after"] = changed

        self._values.when_resolved(keep_changed)
