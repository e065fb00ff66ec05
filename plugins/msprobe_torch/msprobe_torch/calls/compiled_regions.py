"""Keep the recorder from PyTorch's compilers, and report a compiled region as one call.

Every use of dynamo's private parts is here. Where one is missing, `is_tracing` still keeps the recorder out of graphs.
"""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from types import CodeType, FrameType
from typing import Any

import torch

from msprobe_core.record.backend import Api, Observer
from msprobe_core.record.patching import ImportPatch, patched
from msprobe_torch.reduced_floats import autocast_dtype

_DYNAMO, _EVAL_FRAME = "torch._dynamo", "torch._dynamo.eval_frame"
_is_compiling, _is_jit_tracing = torch.compiler.is_compiling, torch._C._is_tracing


def is_tracing() -> bool:
    return _is_compiling() or _is_jit_tracing()


def uncompiled(module: Any) -> Any:
    """The module that was given to `torch.compile`."""
    while type(module).__name__ == "OptimizedModule":
        module = module._orig_mod
    return module


class CompiledRegions:
    """Takes the recorder's patches off while compiled code runs, so that its guards hold and nothing is recompiled."""

    def __init__(self, observer: Observer, apis: bool, suspended: Callable[[], AbstractContextManager[None]]) -> None:
        self._observer = observer
        self._apis = apis
        self._suspended = suspended
        self._open: dict[int, tuple[FrameType, ExitStack, Callable[[Any], None] | None]] = {}
        """The region that each thread is in: its frame, what resumes recording, and what takes its output."""

    @contextmanager
    def watched(self) -> Iterator[None]:
        with ExitStack() as undo:

            def import_dynamo(execute: Callable[[Any], None], module: Any) -> None:
                self._unpatched(execute, module)  # it keeps `Module.__call__`, to tell whether a class overrides it
                self._patch(undo)

            if _EVAL_FRAME in sys.modules:
                self._patch(undo)
            else:
                undo.enter_context(ImportPatch([_DYNAMO], import_dynamo))
            yield

    def _patch(self, undo: ExitStack) -> None:
        eval_frame = sys.modules[_EVAL_FRAME]
        # A compiled function calls this as it begins and as it ends, both times with dynamo switched off.
        if hasattr(eval_frame, "_maybe_set_eval_frame"):
            undo.enter_context(patched(eval_frame, "_maybe_set_eval_frame", self._switch))
        if hasattr(eval_frame.OptimizedModule, "_initialize"):  # it keeps the module's `__call__` for good
            undo.enter_context(patched(eval_frame.OptimizedModule, "_initialize", self._unpatched))

    def _unpatched(self, original: Callable[..., Any], *args: Any) -> Any:
        with self._suspended():
            return original(*args)

    def _switch(self, original: Callable[[Any], Any], callback: Any) -> Any:
        frame = sys._getframe(2)
        while frame.f_back is not None and str(frame.f_globals.get("__name__")).startswith("msprobe_"):
            frame = frame.f_back  # past the same patch of another observer
        region = self._open.get(threading.get_ident())
        if region is None and callback is not None and _is_compiled_function(frame.f_code):
            self._begin(frame)
        elif region is not None and region[0] is frame:
            try:
                return original(callback)
            finally:
                self._end(frame)
        return original(callback)

    def _begin(self, frame: FrameType) -> None:
        finish = None
        if self._apis:
            given = frame.f_locals
            # Like a collective, it is reported in two halves: there is no call that could be wrapped.
            api = Api("Compiled", _name(given["fn"]))
            dtype = autocast_dtype()
            notes = {} if dtype is None else {"computes_in": dtype}
            finish = self._observer.call_collective(api, _nothing, given["args"], given["kwargs"], notes)[1]
        resume = ExitStack()
        resume.enter_context(self._suspended())
        self._open[threading.get_ident()] = frame, resume, finish

    def _end(self, frame: FrameType) -> None:
        _, resume, finish = self._open.pop(threading.get_ident())
        resume.close()
        if finish is not None:
            finish(frame.f_locals.get("result", ()))


def _is_compiled_function(code: CodeType) -> bool:
    """Older releases call it `_fn`, like the wrapper that disables dynamo, and keep no `result` to record."""
    return code.co_name == "compile_wrapper" or (code.co_name == "_fn" and "callback" in code.co_freevars)


def _name(function: Any) -> str:
    function = getattr(function, "__wrapped__", function)
    owner = getattr(function, "__self__", function)
    return type(owner).__name__ if isinstance(owner, torch.nn.Module) else getattr(function, "__name__", "function")


def _nothing(*args: Any, **kwargs: Any) -> None:
    return None
