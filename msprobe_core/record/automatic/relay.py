"""One observer that stays on a framework for the whole program, and passes its calls to whoever is recording."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

from msprobe_core.dump.entries import Entry
from msprobe_core.record.backend import Api, Args, HookManager, Kwargs, Observer, PassiveObserver

_NOBODY = PassiveObserver()


class Relay(PassiveObserver):
    """A recording may begin in the middle of a call, which it still gets from here."""

    def __init__(self, hooks: HookManager) -> None:
        self.hooks = hooks
        self.target: Observer = _NOBODY
        self.is_early = True
        """Whether ops are observed although nobody records them, to find where the program's work begins."""
        self.thread = threading.current_thread()
        """The one whose ops are observed outside any model, too."""
        self._wants_apis = False
        self._observed: tuple[str | None, threading.Thread] | None = None
        self._api_hooks = ExitStack()
        self._is_installed = False

    @contextmanager
    def installed(self) -> Iterator[None]:
        """The hooks on modules stay on, since a program may keep a module's bound `__call__`."""
        with self.hooks.observe(self, apis=False):
            self._is_installed = True
            try:
                self._observe_apis()
                yield
            finally:
                self._is_installed = False
                self._api_hooks.close()

    @contextmanager
    def feeding(self, observer: Observer, apis: bool) -> Iterator[None]:
        """What `HookManager.observe` is to a debugger."""
        self.target, self._wants_apis = observer, apis
        self._observe_apis()
        try:
            yield
        finally:
            self.target, self._wants_apis = _NOBODY, False
            self._observe_apis()

    def move_to_this_thread(self) -> None:
        self.thread = threading.current_thread()
        self._observe_apis()

    def end_early_observation(self) -> None:
        self.is_early = False
        self._observe_apis()

    def call_module(self, module: Any, func: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        return self.target.call_module(module, func, args, kwargs)

    def call_api(self, api: Api, func: Callable[..., Any], args: Args, kwargs: Kwargs, written: Any = None) -> Any:
        return self._target_of_apis().call_api(api, func, args, kwargs, written)

    def call_collective(
        self, api: Api, func: Callable[..., Any], args: Args, kwargs: Kwargs, notes: Entry
    ) -> tuple[Any, Callable[[Any], None]]:
        return self._target_of_apis().call_collective(api, func, args, kwargs, notes)

    def optimizer_step(self, optimizer: Any) -> AbstractContextManager[None]:
        return self.target.optimizer_step(optimizer)

    def optimizer_closure(self) -> AbstractContextManager[None]:
        return self.target.optimizer_closure()

    def loss_scaled(self, scale: Any) -> None:
        self.target.loss_scaled(scale)

    def backward_pass(self) -> AbstractContextManager[None]:
        return self.target.backward_pass()

    def dropout_removed(self, rate: float) -> None:
        self.target.dropout_removed(rate)

    def region(self, name: str) -> AbstractContextManager[None]:
        return self.target.region(name)

    def _target_of_apis(self) -> Observer:
        return self.target if self._wants_apis or not self.is_early else _NOBODY

    def _observe_apis(self) -> None:
        wanted = "early" if self.is_early else "all" if self._wants_apis else None
        if self._is_installed and (wanted, self.thread) != self._observed:
            self._observed = wanted, self.thread
            self._api_hooks.close()
            if wanted is not None:
                observe = self.hooks.observe_early if self.is_early else partial(self.hooks.observe, apis=True)
                self._api_hooks.enter_context(observe(_OnlyApis(self)))


class _OnlyApis(PassiveObserver):
    def __init__(self, observer: Observer) -> None:
        self._observer = observer

    def call_api(self, api: Api, func: Callable[..., Any], args: Args, kwargs: Kwargs, written: Any = None) -> Any:
        return self._observer.call_api(api, func, args, kwargs, written)

    def call_collective(
        self, api: Api, func: Callable[..., Any], args: Args, kwargs: Kwargs, notes: Entry
    ) -> tuple[Any, Callable[[Any], None]]:
        return self._observer.call_collective(api, func, args, kwargs, notes)

    def backward_pass(self) -> AbstractContextManager[None]:
        return self._observer.backward_pass()

    def region(self, name: str) -> AbstractContextManager[None]:
        return self._observer.region(name)
