"""Everything that is changed in PyTorch while one observer watches it, and how all of that is undone."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache, partial
from types import MethodType
from typing import Any

import torch
from torch import nn

from msprobe_core.record.backend import Api, Observer, PreHookedCall
from msprobe_core.record.calls.arguments import signature_of
from msprobe_core.record.patching import patched, patched_in_place
from msprobe_torch.calls.callsites import reflected
from msprobe_torch.calls.collectives import Collectives
from msprobe_torch.calls.compiled_regions import CompiledRegions, is_tracing, uncompiled
from msprobe_torch.calls.extensions import extensions_reported_to
from msprobe_torch.calls.mode import ApiMode, FunctionCache, has_foreign_torch_function
from msprobe_torch.calls.transforms import transforms_reported_to
from msprobe_torch.calls.undispatched import undispatched_collectives
from msprobe_torch.training.autograd import ENGINE_ENTRY, FUNCTION_BASE
from msprobe_torch.training.loss_scaling import scalers_reported_to
from msprobe_torch.training.optimizers import OptimizerSteps

# In evaluation these run one fused kernel, unless they find a mode.
_FAST_PATHS = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)
# Autograd functions that only pass tensors through, for hooks and checkpoints.
_PASS_THROUGH_MODULES = (
    "torch.utils.",
    "torch.nn.parallel.",
    "torch.distributed.fsdp.",
    "torch._functorch.",
    "deepspeed.runtime.zero.parameter_offload",
)


class Interception:
    def __init__(self, observer: Observer, functions: FunctionCache | None, optimizers: OptimizerSteps) -> None:
        """Without a functions, API calls are not observed."""
        self._observer = observer
        self._optimizers = optimizers
        self._collectives = Collectives(observer)
        self._mode = None if functions is None else ApiMode(observer, functions, self._collectives)
        self._thread = threading.get_ident()
        self._patches = ExitStack()
        self._suspensions = 1
        """The patches are on while this is 0."""

    @contextmanager
    def installed(self) -> Iterator[None]:
        with ExitStack() as undo:
            undo.enter_context(self._optimizers.reported_to(self._observer))
            undo.enter_context(CompiledRegions(self._observer, self._mode is not None, self._suspended).watched())
            if self._mode is not None:
                undo.enter_context(self._mode.turned_on())
                undo.callback(setattr, self._mode, "live", False)
            undo.callback(self._suspend)
            self._resume()
            yield

    @contextmanager
    def _suspended(self) -> Iterator[None]:
        self._suspend()
        try:
            with ExitStack() as undo:
                if self._mode is not None:
                    undo.enter_context(self._mode.turned_off())
                yield
        finally:
            self._resume()

    def _suspend(self) -> None:
        self._suspensions += 1
        self._patches.close()

    def _resume(self) -> None:
        self._suspensions -= 1
        if self._suspensions:
            return
        patch = self._patches.enter_context
        patch(patched(nn.Module, "__call__", self._call_module))
        patch(scalers_reported_to(self._observer))
        if self._mode is not None:
            patch(patched(FUNCTION_BASE, "apply", self._apply_function))
            patch(patched(torch.Tensor, "__radd__", reflected))
            patch(patched(torch.Tensor, "__rmul__", reflected))
            patch(self._collectives.watching_completion())
            for function, api in undispatched_collectives():
                patch(patched_in_place(function, partial(self._call_collective, api)))
            if hasattr(torch.autograd, ENGINE_ENTRY):
                patch(patched(torch.autograd, ENGINE_ENTRY, self._run_backward))
            patch(extensions_reported_to(self._observer))
            patch(transforms_reported_to(self._observer))

    def _call_module(self, original: Callable[..., Any], module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_tracing():
            return original(module, *args, **kwargs)
        if self._optimizers.open_steps:
            self._optimizers.end_failed_steps()
        call: Callable[..., Any] = MethodType(original, module)
        if isinstance(module, _FAST_PATHS) and not module.training:  # also without a mode: this call may turn one on
            call = partial(_with_fast_path, call)
        # A mode belongs to one thread. Another is followed into models, but not into a loader's transforms.
        is_other_thread = self._mode is not None and threading.get_ident() != self._thread
        if is_other_thread and next(module.parameters(), None) is not None:
            call = partial(self._with_mode, call)
        inner = uncompiled(module)
        # A compiler would trace the recorder's hook along with the others.
        if module._forward_pre_hooks and inner is module and module._compiled_call_impl is None:
            call = PreHookedCall(call, module.register_forward_pre_hook)
        return self._observer.call_module(inner, call, args, kwargs)

    def _run_backward(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """`backward` is itself a call during which PyTorch turns the mode off."""
        with self._observer.backward_pass():
            return self._with_mode(original, *args, **kwargs)

    def _with_mode(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._mode is None or self._mode.is_on():
            return call(*args, **kwargs)
        with self._mode.turned_on():
            return call(*args, **kwargs)

    def _call_collective(self, api: Api, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """As if the call had reached the mode, which is off meanwhile: the `isend` inside a `send` is not recorded."""
        mode = self._mode
        if is_tracing() or mode is None or not (mode.is_on() and torch._C._is_torch_function_mode_enabled()):
            return original(*args, **kwargs)
        with mode.turned_off():
            return self._collectives.call(api, original, args, kwargs)

    def _apply_function(self, original: Callable[..., Any], cls: type, /, *args: Any, **kwargs: Any) -> Any:
        api = None if is_tracing() or self._mode is None or not self._mode.is_on() else _function_api(cls)
        if api is None:
            return original(cls, *args, **kwargs)
        return self._observer.call_api(api, MethodType(original, cls), args, kwargs)


def _with_fast_path(call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with patched(torch.overrides, "has_torch_function", has_foreign_torch_function):
        return call(*args, **kwargs)


@lru_cache(maxsize=256)
def _function_api(cls: Any) -> Api | None:
    if cls.__module__.startswith(_PASS_THROUGH_MODULES) or cls.__name__ == "BackwardHookFunction":
        return None
    names, defaults = signature_of(cls.forward)
    takes_context = cls.setup_context is torch.autograd.Function.setup_context
    return Api("Function", cls.__name__, names[takes_context:], defaults, container=True)
