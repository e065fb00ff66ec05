"""See PyTorch's API calls through a TorchFunctionMode, which needs no list of ops and replaces no function.

Every use of the private stack of modes is here.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CodeType, FrameType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack, _pop_mode, _push_mode
from torch.utils._device import DeviceContext

from msprobe_core.record.backend import Args, Kwargs, Observer
from msprobe_torch.calls.callsites import call_site, caller_of, dispatching_frame
from msprobe_torch.calls.collectives import Collectives
from msprobe_torch.calls.compiled_regions import is_tracing
from msprobe_torch.calls.functions import TorchFunction, Usage


class FunctionCache:
    """The functions that were called, and their call sites. It outlives each step's mode."""

    def __init__(self) -> None:
        self.functions: dict[Any, TorchFunction] = {}
        self.usages: dict[tuple[Any, ...], tuple[Usage, bool, CodeType]] = {}
        """Also whether the place clips gradients, and its code, so that no other takes its id."""


class ApiMode(TorchFunctionMode):
    def __init__(self, observer: Observer, cache: FunctionCache, collectives: Collectives) -> None:
        super().__init__()
        self._observer = observer
        self._functions, self._usages = cache.functions, cache.usages
        self._collectives = collectives
        self.live = True
        """False once recording has stopped. PyTorch may keep it a while, as on the threads of a backward pass."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if is_tracing():  # first, since dynamo may be tracing these very lines
            return func(*args, **kwargs)
        try:
            function = self._functions[func]
        except (KeyError, TypeError):
            function = self._add_function(func)
        if function.api is None and not function.is_python:
            return func(*args, **kwargs)
        frame = sys._getframe(1)
        if function.is_python and (dispatcher := dispatching_frame(frame)) is not None:
            if len(args) + len(kwargs) < len(function.parameters) or function.has_varargs:
                kwargs = _with_dropped(function, dispatcher, args, kwargs)
            frame = caller_of(dispatcher)
        if function.api is None or not self.live:
            return func(*args, **kwargs)
        key = (function, id(frame.f_code), frame.f_lasti, len(args), *kwargs)
        usage, clips, _ = self._usages.get(key) or self._add_usage(key, function, frame, args, kwargs)
        written = usage.written(args, kwargs) if usage.moved or usage.unwritten else None
        if usage.api.prefix == "Distributed":
            return self._collectives.call(usage.api, func, *(written or (args, kwargs)))
        if clips:
            with self._observer.region("clip_grad"):
                return self._observer.call_api(usage.api, func, args, kwargs, written)
        return self._observer.call_api(usage.api, func, args, kwargs, written)

    def _add_function(self, func: Callable[..., Any]) -> TorchFunction:
        function = TorchFunction(func)
        if type(func).__hash__ is not None:
            self._functions[func] = function
        return function

    def _add_usage(
        self, key: tuple[Any, ...], function: TorchFunction, frame: FrameType, args: Args, kwargs: Kwargs
    ) -> tuple[Usage, bool, CodeType]:
        site = call_site(frame)
        usage = function.usage(site, len(args), kwargs.keys())
        return self._usages.setdefault(key, (usage, site.clips_gradients, frame.f_code))

    def is_on(self) -> bool:
        """Whether this thread's calls reach the mode."""
        return self in _get_current_function_mode_stack()

    @contextmanager
    def turned_on(self) -> Iterator[None]:
        """For this thread. It goes beneath the program's own modes, so that those may end before it or after it."""
        modes = _get_current_function_mode_stack()
        devices = [mode for mode in modes if isinstance(mode, DeviceContext)]  # PyTorch wants these lowest
        _set_modes([*devices, self, *(mode for mode in modes if mode not in devices)])
        try:
            yield
        finally:
            modes = _get_current_function_mode_stack()
            _set_modes([mode for mode in modes if mode is not self and not _is_finished(mode)])

    @contextmanager
    def turned_off(self) -> Iterator[None]:
        modes = _get_current_function_mode_stack()
        _set_modes([mode for mode in modes if mode is not self])
        try:
            yield
        finally:
            _set_modes(modes)


def has_foreign_torch_function(original: Callable[[Any], bool], values: Any) -> bool:
    """`has_torch_function` as it would be without the recorder."""
    modes = _get_current_function_mode_stack()
    _set_modes([mode for mode in modes if not isinstance(mode, ApiMode)])
    try:
        return original(values)
    finally:
        _set_modes(modes)


def is_only_mode() -> bool:
    """Whether one mode is on. Another would run its own code between a module and its op."""
    return torch._C._len_torch_function_stack() == 1


def _is_finished(mode: Any) -> bool:
    return isinstance(mode, ApiMode) and not mode.live


def _set_modes(modes: list[Any]) -> None:
    for _ in range(torch._C._len_torch_function_stack()):
        _pop_mode()
    for mode in modes:
        _push_mode(mode)


def _with_dropped(function: TorchFunction, dispatcher: FrameType, args: Args, kwargs: Kwargs) -> Kwargs:
    """PyTorch forgets to hand a mode some arguments, such as the `weight` of `l1_loss`, which would change results."""
    given = dispatcher.f_locals
    dropped = {
        name: given[name]
        for place, (name, parameter) in enumerate(function.parameters.items())
        if (place >= len(args) or parameter.kind is parameter.KEYWORD_ONLY)
        and parameter.default is not parameter.empty
        and name not in kwargs
        and given.get(name, parameter.default) is not parameter.default
    }
    return {**kwargs, **dropped}
