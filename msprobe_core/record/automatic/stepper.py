"""Find where a program's steps begin and end.

A step begins when a model is called or entered through a method such as `encode`, or, without modules, when an op uses
a weight. After an optimizer's step the recording pauses, and the next beginning counts on. Without an optimizer, a
step lasts until the same model is run again.
"""

import gc
import sys
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from types import FrameType
from typing import Any, Literal, Protocol

from msprobe_core.ops.traits import Trait, traits_of
from msprobe_core.plugins import Plugins
from msprobe_core.record.automatic import callers
from msprobe_core.record.automatic.callers import Method
from msprobe_core.record.automatic.provisional import ProvisionalStep
from msprobe_core.record.automatic.relay import Relay
from msprobe_core.record.automatic.settings import RunSettings
from msprobe_core.record.backend import Api, Args, Kwargs, Observer
from msprobe_core.record.calls.module_tree import has_weights
from msprobe_core.record.debugger import Debugger
from msprobe_core.record.guard import Guard
from msprobe_core.record.values.encoder import tensors_in

_Role = Method | Literal["uses weights", "no model", "builds a model", "other"]
"""What an op outside any call of a model is a part of."""


class WatchedProgram(Protocol):
    """What the steppers of all frameworks share."""

    def may_record(self, recorder: object) -> bool: ...

    def choose(self, recorder: object) -> None: ...

    def rank_for(self, stepper: "Stepper | None") -> int | None: ...


class Stepper(Relay):
    def __init__(self, framework: str, settings: RunSettings, plugins: Plugins, program: WatchedProgram) -> None:
        class AutomaticDebugger(Debugger):
            _is_started_by_user = False

            def _observe(_, observer: Observer, apis: bool) -> AbstractContextManager[None]:
                return self.feeding(observer, apis)

        AutomaticDebugger.framework = framework
        self.debugger = AutomaticDebugger(**settings.options, plugins=plugins)
        super().__init__(self.debugger.hooks)
        config, folder = settings.config, settings.provisional_folder(framework)
        self.provisional = ProvisionalStep(config, self.hooks, plugins.collectors()[config.task], self.feeding, folder)
        self._program, self._settings = program, settings
        self._guard = Guard(self.hooks, lambda error: None, active=True)  # a module may be only half built
        self._changing_threads, self._has_changed_threads = threading.Lock(), False
        self._rank: int | None = None
        self._has_begun = self._has_models = self._is_updated = self._in_model = self._in_op = False
        self._ran_ops_first = False
        """Whether a model's method has begun with an op, so that its next run can be found only by its ops."""
        self._optimizer: Any = None
        """The one whose step is running."""
        self._reports, self._in_closure = ExitStack(), False
        self._reported_to: Observer | None = None
        self._has_optimizer: bool | None = None
        self._ran: set[Hashable] = set()
        """The models, and their methods, that have run in this step."""
        self._method_frame: FrameType | None = None
        """That of the method through which a model was entered, until it is seen to have returned."""

    def call_module(self, module: Any, func: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        frame = sys._getframe(1)
        if not self._in_model and threading.current_thread() is not self.thread:
            self._follow_to_this_thread(module, frame)
        if self._in_model or not self._is_main_line():
            return self.target.call_module(module, func, args, kwargs)
        if callers.is_inside(self.hooks.data_packages, frame):
            return self.target.call_module(module, func, args, kwargs) if self._has_begun else func(*args, **kwargs)
        if not has_weights(self.hooks, module):
            if not (self._has_begun or self._has_models or self._in_op):
                self.provisional.add(self._program.rank_for(self), module)
            return self._as_op(self.target.call_module, module, func, args, kwargs)
        self._in_model = True
        try:
            if (method := callers.method_around(self.hooks, module, frame)) is None:
                self._begin(id(module), module)
            else:
                self._enter(method)
            if method is None or not self._ran_ops_first:
                self.end_early_observation()
            return self.target.call_module(module, func, args, kwargs)
        finally:
            self._in_model = False

    def call_api(self, api: Api, func: Callable[..., Any], args: Args, kwargs: Kwargs, written: Any = None) -> Any:
        if self._in_model or self._in_op or not (self.is_early or self._method_frame) or not self._is_main_line():
            return super().call_api(api, func, args, kwargs, written)
        if not self._as_op(self._before_op, api, (args, kwargs), sys._getframe(1)):
            return self._as_op(lambda: func(*args, **kwargs))
        return self._as_op(super().call_api, api, func, args, kwargs, written)

    @contextmanager
    def optimizer_step(self, optimizer: Any) -> Iterator[None]:
        if self._optimizer is not None or not self._program.may_record(self):  # the first wraps this one
            yield
            return
        self._has_optimizer, self._optimizer = True, optimizer
        try:
            with self._reports:
                # Several optimizers, or a step for each group of weights, make one update. A closure begins another.
                if self._is_updated and self._as_op(self._guard.run, self.hooks.pending_update, optimizer):
                    self._as_op(self.debugger.start)
                self._report_optimizer()
                yield
        finally:
            self._optimizer = self._reported_to = None
        self.loss_scale_updated()

    @contextmanager
    def optimizer_closure(self) -> Iterator[None]:
        was_in_closure, self._in_closure, first = self._in_closure, True, self.target
        try:
            with first.optimizer_closure():
                yield
        finally:
            self._in_closure = was_in_closure
        if self.target is not first:  # the recording began in the closure
            self._report_optimizer()

    def _report_optimizer(self) -> None:
        if self._optimizer is not None and self.target is not self._reported_to:
            self._reported_to = self.target
            if self.debugger.recorder is not None:
                self.debugger.recorder.end_pass()
            self._reports.enter_context(self.target.optimizer_step(self._optimizer))

    def loss_scale_updated(self) -> None:
        """It comes after the optimizer's step, and also where the scaler has skipped that."""
        if self._has_begun and self._program.may_record(self):
            self._is_updated, self._method_frame = True, None
            self._as_op(self.debugger.stop)

    def _follow_to_this_thread(self, module: Any, frame: FrameType) -> None:
        """Steps are counted on the first thread that runs a model, until it ends or the main thread runs one."""
        with self._changing_threads:
            is_taken = (self._has_begun or self._has_changed_threads) and self.thread.is_alive()
            if is_taken and threading.current_thread() is not threading.main_thread():
                return
            in_backward = self.hooks.autograd is not None and self.hooks.autograd.in_backward()
            if in_backward or callers.is_inside(self.hooks.data_packages, frame) or not has_weights(self.hooks, module):
                return
            self._has_changed_threads = True
            self.move_to_this_thread()

    def _is_main_line(self) -> bool:
        in_update = self._optimizer is not None and not self._in_closure
        if threading.current_thread() is not self.thread or in_update or not self._program.may_record(self):
            return False
        return self.hooks.autograd is None or not self.hooks.autograd.in_backward()

    def _before_op(self, api: Api, arguments: Any, frame: FrameType) -> bool:
        """False for an op that is not to be recorded."""
        if self._method_frame is not None and callers.is_running(self._method_frame, frame):
            return True
        self._method_frame = None
        role = self._guard.run(self._role_of, api, arguments, frame) if self.is_early else None
        if isinstance(role, Method):
            self._ran_ops_first = True
            self._enter(role)
        elif role == "uses weights" and not self._has_models:
            if self._is_updated or not self._has_begun:
                self._begin(object())
        elif role == "builds a model":
            self._has_models = True
            self.provisional.drop()
        elif not self._has_begun and (role == "uses weights" or (role == "no model" and not self._has_models)):
            self.provisional.add(self._program.rank_for(self))
        return self._has_begun or role in ("uses weights", "no model")

    def _role_of(self, api: Api, arguments: Any, frame: FrameType) -> _Role:
        hooks = self.hooks
        if callers.is_inside(("importlib", *hooks.data_packages), frame):
            return "other"
        methods = callers.module_methods(hooks, frame)
        if building := next((method for method in methods if method.frame.f_code.co_name == "__init__"), None):
            return "builds a model" if has_weights(hooks, building.module) else "other"
        if any(map(callers.loads_weights, methods)):
            return "other"
        if entered := next(filter(partial(callers.runs_model, hooks), methods), None):
            return entered if has_weights(hooks, entered.module) else "no model"
        if methods:
            return "other"
        computes = not api.in_place and not traits_of(api.name) & (Trait.REARRANGING | Trait.CAST)
        if not computes or hooks.autograd is None or hooks.autograd.mark() is None:
            return "no model"
        given = tensors_in(hooks.tensors, arguments)
        return "uses weights" if any(hooks.autograd.edges(tensor) for _, tensor in given) else "no model"

    def _enter(self, method: Method) -> None:
        if method.frame is not self._method_frame or self._is_updated:
            self._begin((id(method.module), method.frame.f_code), method.module)
            self._method_frame = method.frame
            if self.debugger.recorder is not None:
                self.debugger.recorder.add_model(method.module)

    def _begin(self, what: Hashable, model: Any = None) -> None:
        """Begin a step with `what`, unless the present one goes on."""
        if not self._has_begun:
            self._program.choose(self)
            self._rank = self._program.rank_for(self)
        elif self._is_updated or (what in self._ran and not self._expects_optimizer()):
            self.debugger.step()
            if self._settings.stops_before(self.debugger.current_step):
                sys.exit()
            self._ran.clear()
        self._has_begun, self._is_updated = True, False
        self._ran.add(what)
        self.debugger.start(rank_id=self._rank)
        if self.debugger.recorder is not None:
            self.debugger.recorder.begin_pass(model is not None and self._is_evaluated(model))

    def _is_evaluated(self, model: Any) -> bool:
        """Only a program that trains has evaluation passes."""
        is_tracked = self.hooks.autograd is None or self.hooks.autograd.mark() is not None
        return not is_tracked and not getattr(model, "training", True) and self._expects_optimizer()

    def _expects_optimizer(self) -> bool:
        """Gradients may be accumulated over many calls before the first step, so look for the optimizer itself."""
        if self._has_optimizer is None:
            classes = {type(value) for value in gc.get_objects()}
            self._has_optimizer = any(base.__name__ == "Optimizer" for cls in classes for base in cls.__mro__)
        return self._has_optimizer

    def _as_op(self, action: Callable[..., Any], *args: Any) -> Any:
        """Ops that `action` calls begin no step."""
        in_op, self._in_op = self._in_op, True
        try:
            return action(*args)
        finally:
            self._in_op = in_op
