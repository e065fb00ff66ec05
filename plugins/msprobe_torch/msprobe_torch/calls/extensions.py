"""Kernels that no function mode sees: Triton's, and MindSpeed's fused ops."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from importlib.util import find_spec
from typing import Any

import torch

from msprobe_core.record.backend import Api, Observer
from msprobe_core.record.calls.arguments import signature_of
from msprobe_core.record.patching import ImportPatch, patched
from msprobe_torch.calls.compiled_regions import is_tracing

# An autotuner launches a kernel many times over the same tensors, so it is the outermost launcher that is recorded.
_LAUNCHERS = {
    "triton.runtime.jit": ("JITFunction",),
    "triton.runtime.autotuner": ("Autotuner", "Heuristics"),
    "triton.runtime.interpreter": ("InterpretedFunction",),
}


@contextmanager
def extensions_reported_to(observer: Observer) -> Iterator[None]:
    with ExitStack() as undo:

        def patch_launchers(module: Any) -> None:
            for name in _LAUNCHERS[module.__name__]:
                if hasattr(getattr(module, name, None), "run"):
                    undo.enter_context(patched(getattr(module, name), "run", partial(_launch, observer)))

        def import_launchers(execute: Callable[[Any], None], module: Any) -> None:
            execute(module)
            patch_launchers(module)

        for module in filter(None, map(sys.modules.get, _LAUNCHERS)):
            patch_launchers(module)
        undo.enter_context(ImportPatch(_LAUNCHERS, import_launchers))
        for owner, name, api in _mindspeed_bindings():
            undo.enter_context(patched(owner, name, partial(_call, observer, api)))
        yield


@cache
def triton_file() -> str | None:
    """Found without importing it, which the program may do only later."""
    module = sys.modules.get("triton")
    return getattr(module, "__file__", None) if module else getattr(find_spec("triton"), "origin", None)


def _call(observer: Observer, api: Api, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return observer.call_api(api, original, args, kwargs)


def _launch(observer: Observer, original: Callable[..., Any], kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A kernel writes through its arguments. So, like a collective, it has its tensors as its output."""
    if kwargs.get("warmup") or is_tracing():  # a warm-up only compiles
        return original(kernel, *args, **kwargs)
    function = kernel
    while hasattr(function, "fn"):
        function = function.fn
    api = Api("Triton", getattr(function, "__name__", "kernel"), *signature_of(function), in_place=True)
    given = {name: value for name, value in kwargs.items() if name not in ("grid", "warmup")}
    result, finish = observer.call_collective(api, lambda *_, **__: original(kernel, *args, **kwargs), args, given, {})
    finish(tuple(value for value in (*args, *given.values()) if isinstance(value, torch.Tensor)))
    return result


def _mindspeed_bindings() -> list[tuple[Any, str, Api]]:
    """Each op has a Python function named `npu_...`, which MindSpeed's other modules import by name."""
    if "mindspeed" not in sys.modules:
        return []
    modules = {name: module for name, module in list(sys.modules.items()) if name.startswith("mindspeed.") and module}
    apis = {
        id(value): Api("MindSpeed", name, *signature_of(value))
        for path, module in modules.items()
        if path.startswith("mindspeed.ops.")
        for name, value in vars(module).items()
        if name.startswith("npu_") and callable(value)
    }
    members = ((module, name, value) for module in modules.values() for name, value in vars(module).items())
    return [(module, name, apis[id(value)]) for module, name, value in members if id(value) in apis]
