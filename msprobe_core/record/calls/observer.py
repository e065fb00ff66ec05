"""The observer that runs a framework's calls, decides which of them are recorded, and keeps those that are open."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from types import FrameType
from typing import Any

from msprobe_core.dump.entries import Entry
from msprobe_core.record import dropout
from msprobe_core.record.backend import Api, Args, Kwargs, PassiveObserver
from msprobe_core.record.calls.backward_threads import BackwardThreads
from msprobe_core.record.calls.forward_records import ForwardRecords, OpenCall
from msprobe_core.record.calls.module_tree import ModulePath, ModuleTree
from msprobe_core.record.calls.optimizer_steps import OptimizerStep
from msprobe_core.record.calls.picks import note_picked
from msprobe_core.record.calls.stacks import Stacks
from msprobe_core.record.calls.unobserved_updates import UnobservedUpdates
from msprobe_core.record.quantised.layers import QuantisedLayers, may_round
from msprobe_core.record.step import StepRecording


class CallObserver(PassiveObserver):
    def __init__(self, recording: StepRecording, tree: ModuleTree, stacks: Stacks, finds_models: bool) -> None:
        self._recording = recording
        self._tree = tree
        self._stacks = stacks if recording.collector.context.config.extra_info else None
        self._finds_models = finds_models
        self._records = ForwardRecords(recording, tree, self._stacks)
        self._threads = BackwardThreads(recording, self._stacks)
        self._quantised = QuantisedLayers(recording)
        self._optimizer_step: OptimizerStep | None = None
        self._updates = UnobservedUpdates(recording, tree)
        recording.guarded(self._updates.read_new_weights)
        self.model_calls = 0
        """How many times the outermost module has been called."""
        self.token_range: range | None = None
        """Which of those calls are recorded; None for all, and for what runs between them."""
        self.dumped_module: ModulePath | None = None
        """The module given to `module_dump`: it is recorded at any level, and meanwhile no API is."""
        if dropout.is_removed():
            recording.writer.header.setdefault("removed_dropout", [])

    def add_model(self, model: Any) -> None:
        self._tree.add_model(model)
        self._recording.guarded(self._updates.read_new_weights)

    def begin_pass(self, is_evaluation: bool) -> None:
        """Say whether the calls from here on only evaluate a model that the program trains."""
        header = self._recording.writer.header
        header["evaluation"] = is_evaluation and header.get("evaluation", True)
        self._records.is_evaluating = is_evaluation

    def end_pass(self) -> None:
        self._records.is_evaluating = False

    def detach(self) -> None:
        self._recording.guarded(self._updates.end)
        self._records.parameters.remove()

    def call_module(self, module: Any, func: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        recording = self._recording
        if recording.guard.thread.busy:
            return func(*args, **kwargs)
        calls = self._threads.open_calls()
        call = recording.guarded(self._begin_module, module, func, args, kwargs, calls, sys._getframe(1))
        if call is None:
            return func(*args, **kwargs)
        call.frame = sys._getframe()
        calls.append(call)
        try:
            output = func(*args, **kwargs)
        except BaseException:
            recording.guarded(self._records.end_raised, call)
            raise
        finally:
            calls.pop()
            call.frame = None
            if call.pre_hook is not None:
                call.pre_hook.remove()
        if call.place is not None and "parameters" in call.body:
            self._updates.note_use(call.place.path, call.body["parameters"])
        if call.selected and self._quantised.concerns(call, module):
            recording.guarded(self._quantised.describe, call, module, args, kwargs, output, calls)
        recording.guarded(self._records.end_module, call, output)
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
            result = args[0] if output is None and api.in_place and args else output
            if api.facts.picks and args and call.selected and not self._threads.open_calls():
                self._recording.guarded(note_picked, self._recording, call, args[0], output)
            self._recording.guarded(self._records.end_api, call, api, result)
        return output

    def call_collective(
        self, api: Api, func: Callable[..., Any], args: Args, kwargs: Kwargs, notes: Entry
    ) -> tuple[Any, Callable[[Any], None]]:
        call, result = self._run_api(api, func, args, kwargs, (args, kwargs))
        unfinished = self._recording.unfinished
        if "computes_in" in notes:
            self._records.note_precision(notes["computes_in"], self._recording.thread.calls)

        def finish(output: Any) -> None:
            if unfinished.pop(call, None) is not None:
                self._recording.guarded(self._records.end_api, call, api, output)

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

    def backward_pass(self) -> AbstractContextManager[None]:
        return self._threads.waited_for(sys._getframe(1))

    def dropout_removed(self, rate: float | None) -> None:
        """None stands for the unknown rates of compiled code."""
        recording = self._recording
        calls, autograd = recording.thread.calls, recording.hooks.autograd
        if rate == 0 or "removed_dropout" not in recording.writer.header:
            return
        noted = None if rate is None else float(rate)
        if calls:
            calls[-1].body.setdefault("removed_dropout", []).append(noted)
        elif self.token_range is None and not (autograd is not None and autograd.in_backward()):
            recording.writer.header["removed_dropout"].append(noted)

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
    ) -> tuple[OpenCall | None, Any]:
        recording = self._recording
        flag = recording.guard.thread
        if flag.busy:
            return None, func(*args, **kwargs)
        call, calls = None, self._threads.open_calls()
        if api.facts.is_compiled and recording.thread.region is None:
            self.dropout_removed(None)
        is_wanted = not (recording.collector.finished or self.dumped_module) and (calls or self.token_range is None)
        if is_wanted and not self._records.leaves_out(api, calls):
            call = recording.guarded(self._records.begin_api, api, written[0], written[1], calls, sys._getframe(2))
        if call is not None and api.container:
            call.frame = sys._getframe()
            calls.append(call)
            try:
                return call, func(*args, **kwargs)
            finally:
                calls.pop()
                call.frame = None
        flag.busy = not api.container
        try:
            if call is not None and call.selected and not call.is_extra:
                output = recording.collector.run(call, func, args, kwargs)
            else:
                output = func(*args, **kwargs)
        finally:
            flag.busy = False
        if calls and api.facts.multiplies:
            recording.guarded(self._records.note_product, output, calls)
        if may_round(api.name):
            recording.guarded(self._quantised.note_op, api.name, call, output, calls)
        return call, output

    def _begin_optimizer(self, optimizer: Any, frame: FrameType) -> OptimizerStep:
        source = None if self._stacks is None else self._stacks.capture(frame, None, None).source
        step = OptimizerStep(self._recording, self._tree, optimizer, source)
        self._updates.note_step(step)
        return step

    def _begin_module(
        self, module: Any, func: Any, args: Args, kwargs: Kwargs, calls: list[OpenCall], frame: FrameType
    ) -> OpenCall | None:
        outermost = not calls or (calls[0].api is not None and all(call.api is not None for call in calls))
        if self._finds_models and outermost and id(module) not in self._tree.places:
            self._tree.add_found(module, frame)
            if id(module) in self._tree.places:
                self._updates.read_new_weights()
        is_dumped = self.dumped_module is not None and self.dumped_module.module() is module
        place = self.dumped_module if is_dumped else self._tree.places.get(id(module))
        if place is None or self._recording.collector.finished:
            return None
        if outermost and place.is_root:
            self.model_calls += 1
        if self.token_range is not None and max(self.model_calls - 1, 0) not in self.token_range:
            return None
        return self._records.begin_module(place, is_dumped, func, args, kwargs, calls, frame)
