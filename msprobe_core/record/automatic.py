"""Record a program that never calls the debugger: find its framework and its models, and tell its steps apart."""

import gc
import sys
import threading
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from msprobe_core.plugins import Plugins
from msprobe_core.record.backend import Args, Kwargs, PassiveObserver
from msprobe_core.record.calls.module_tree import has_weights
from msprobe_core.record.debugger import Debugger
from msprobe_core.record.detection import is_mindtorch
from msprobe_core.record.isolation.isolator import experiments_of
from msprobe_core.record.patching import ImportPatch
from msprobe_core.record.seeding import seed_host


class AutomaticRun:
    """Watches each framework that the program imports. The first one to run a model is the one recorded."""

    def __init__(
        self,
        plugins: Plugins,
        frameworks: Collection[str],
        options: Mapping[str, Any],
        seed: int | None = None,
        dropout: bool = True,
    ) -> None:
        """`options` are the debugger's arguments."""
        self._seed, self._dropout = seed, dropout
        self._plugins = plugins
        self._options = options
        self._waiting = {name: backend for name, backend in plugins.backends().items() if name in frameworks}
        self._undo = ExitStack()
        self._importing = 0
        self.debugger: Debugger | None = None
        """The debugger of the framework that is recorded, once a model has run."""

    def __enter__(self) -> "AutomaticRun":
        if self._seed is not None:
            seed_host(self._seed, False)
        self._undo.enter_context(ImportPatch({backend.package for backend in self._waiting.values()}, self._import))
        self._watch_imported()
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if self.debugger is not None:
            self.debugger.close(complete=error_type in (None, SystemExit))
        self._undo.close()

    def _import(self, execute: Callable[[Any], None], module: Any) -> None:
        self._importing += 1
        try:
            execute(module)
        finally:
            self._importing -= 1
        if not self._importing:  # MindTorch imports MindSpore, and is whole only after that
            self._watch_imported()

    def _watch_imported(self) -> None:
        for name, backend in list(self._waiting.items()):
            imported = backend.package in sys.modules and not (backend.package == "torch" and is_mindtorch())
            if imported and self._waiting.pop(name, None) is not None:
                debugger = type("PrecisionDebugger", (Debugger,), {"framework": name})(
                    **self._options, plugins=self._plugins
                )
                if self._seed is not None:
                    experiments_of(debugger.hooks, "be seeded").seed(self._seed)
                if not self._dropout:
                    self._undo.enter_context(experiments_of(debugger.hooks, "turn dropout off").without_dropout())
                self._undo.enter_context(debugger.hooks.observe(_Stepper(debugger, self), apis=False))


class _Stepper(PassiveObserver):
    """Starts a step when a model is called. An optimizer's step ends it, or else that model's next call."""

    def __init__(self, debugger: Debugger, run: AutomaticRun) -> None:
        self._debugger = debugger
        self._run = run
        self._thread = threading.get_ident()
        self._in_model = False
        self._optimizer_depth = 0
        self._called: set[int] = set()
        """The ids of the models that have run in this step."""
        self._has_optimizer: bool | None = None

    def call_module(self, module: Any, func: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        if self._in_model or not self._is_model_call(module):
            return func(*args, **kwargs)
        debugger = self._run.debugger = self._debugger
        before = debugger.recorder
        if id(module) in self._called and not self._expects_optimizer():
            self._end_step()
        if not self._called:
            debugger.start()
        self._called.add(id(module))
        self._in_model = True
        try:
            # A recorder that has only now been attached has missed the beginning of this call.
            recorder = debugger.recorder
            return (
                func(*args, **kwargs)
                if recorder in (None, before)
                else recorder.call_module(module, func, args, kwargs)
            )
        finally:
            self._in_model = False

    @contextmanager
    def optimizer_step(self, optimizer: Any) -> Iterator[None]:
        self._has_optimizer = True
        self._optimizer_depth += 1
        try:
            yield
        finally:
            self._optimizer_depth -= 1
        if not self._optimizer_depth and self._called:
            self._end_step()

    def _is_model_call(self, module: Any) -> bool:
        hooks = self._debugger.hooks
        if self._run.debugger not in (None, self._debugger) or threading.get_ident() != self._thread:
            return False
        if hooks.autograd is not None and hooks.autograd.in_backward():
            return False
        return id(module) in self._called or has_weights(hooks, module)

    def _expects_optimizer(self) -> bool:
        """Gradients may be accumulated over many calls before the first step, so look for the optimizer itself."""
        if self._has_optimizer is None:
            classes = {type(value) for value in gc.get_objects()}
            self._has_optimizer = any(base.__name__ == "Optimizer" for cls in classes for base in cls.__mro__)
        return self._has_optimizer

    def _end_step(self) -> None:
        self._called.clear()
        self._debugger.step()
