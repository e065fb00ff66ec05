"""Record compiled code as one call, and hide the recorder from the compiler.

None of MindSpore's ways to compile has a public hook. Every use of their private API is here.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import mindspore as ms
from mindspore import _c_expression, nn

from msprobe_core.record.backend import Api, Args, Kwargs, Observer
from msprobe_core.record.patching import patched
from msprobe_mindspore.cells import is_builtin
from msprobe_mindspore.internals import compiler_module

log = logging.getLogger("msprobe")

Call = Callable[..., Any]

_GRAPH_MODE = (
    "in GRAPH_MODE the Cells, calls and gradients inside a graph cannot be seen. Use PYNATIVE_MODE to see them."
)


class GraphCompilation:
    """Knows whether compiled code is running, and hides the recorder from a call that has to be compiled first."""

    def __init__(self, hide: Callable[[], AbstractContextManager[Any]]) -> None:
        """Inside `hide()`, nothing of the recorder is left for the compiler to find."""
        self._hide = hide
        self._warned: set[str] = set()
        self.running: list[ExitStack] = []
        """What to undo at the end of each compiled call that has begun."""

    @contextmanager
    def reported_to(self, observer: Observer, apis: bool) -> Iterator[None]:
        """Without `apis`, only the program's own compiled code is reported, and not that of an optimizer."""
        calls = _Calls(self, observer, apis)
        trace, bytecode = compiler_module("jit_trace"), compiler_module("_utils.pijit_context")
        capture = getattr(bytecode, "PIJitCaptureContext", None)
        entry_points: list[tuple[Any, str, Call]] = [
            (getattr(_c_expression, "JitExecutor_", None), "compile", self._compile),
            (getattr(_c_expression, "GraphExecutor_", None), "compile", self._compile),
            (getattr(compiler_module("api"), "_JitExecutor", None), "__call__", calls.jit),
            (nn.Cell, "compile_and_run", calls.graph),
            (trace, "_jit_trace_begin", calls.begin_trace),
            (trace, "_jit_trace_end", calls.end_trace),
            (bytecode, "PreJit", calls.note_arguments),
            (capture, "__enter__", calls.begin_bytecode),
            (capture, "__exit__", calls.end_bytecode),
        ]
        with ExitStack() as undo:
            for owner, name, around in entry_points:
                if hasattr(owner, name):
                    undo.enter_context(patched(owner, name, around))
            yield

    def run(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        self.begin()
        try:
            return call(*args, **kwargs)
        finally:
            self.end()

    def begin(self, hidden: bool = False) -> None:
        self.running.append(ExitStack())
        if hidden:
            self.running[-1].enter_context(self._hide())

    def end(self) -> None:
        if self.running:
            self.running.pop().close()

    def warn_hidden(self, name: str) -> None:
        """The observer may be the recorder or the monitor, so the words have to hold for both."""
        message = (
            _GRAPH_MODE
            if ms.get_context("mode") == ms.GRAPH_MODE
            else f"{name} is compiled, so the Cells and calls inside it cannot be seen. To see them, set MS_JIT=0 in"
            " the environment."
        )
        if message not in self._warned:
            self._warned.add(message)
            log.warning("msprobe: %s", message)

    def _compile(self, original: Call, /, *args: Any, **kwargs: Any) -> Any:
        if not self.running:
            return self.run(self._compile, original, *args, **kwargs)
        self.running[-1].enter_context(self._hide())  # for the rest of the call, which compiles the backward graph
        return original(*args, **kwargs)


class _Calls:
    """Reports the calls of compiled code to one observer."""

    def __init__(self, compiler: GraphCompilation, observer: Observer, apis: bool) -> None:
        self._compiler, self._observer, self._apis = compiler, observer, apis
        self._name = ""
        self._arguments: tuple[Args, Kwargs] = ((), {})

    def jit(self, original: Call, jit: Any, /, *args: Any, **kwargs: Any) -> Any:
        call = partial(self._compiler.run, original, jit)
        is_user_code = not is_builtin(jit.fn) or ms.get_context("mode") == ms.GRAPH_MODE
        if not (self._apis or is_user_code):
            return call(*args, **kwargs)
        written = (args if jit.obj is None else args[1:], kwargs)
        return self._report(_name(jit.fn.__name__, jit.obj), partial(call, *args, **kwargs), written, is_user_code)

    def graph(self, original: Call, cell: Any, /, *args: Any, **kwargs: Any) -> Any:
        call = partial(self._compiler.run, original, cell, *args, **kwargs)
        return self._report(type(cell).__name__, call, (args, kwargs))

    # The capture modes `trace` and `bytecode` run the Python function itself, between a beginning and an end.

    def begin_trace(self, original: Call, name: str, /, *args: Any, **kwargs: Any) -> Any:
        *_, owner, function = name.partition("#")[0].split(".")
        self._name, self._arguments = owner if function == "construct" else function, (args, {})
        self._compiler.begin()
        is_traced = original(name, *args, **kwargs)
        if is_traced:
            self._compiler.end()
            self._compiler.begin(hidden=True)
        return is_traced

    def end_trace(self, original: Call, /, *args: Any, **kwargs: Any) -> Any:
        try:
            output = original(*args, **kwargs)
        finally:
            self._compiler.end()
        return self._report(self._name, lambda: output, self._arguments)

    def note_arguments(self, original: Call, args: Args, kwargs: Kwargs) -> Any:
        if not self._compiler.running:
            self._arguments = (args, kwargs)
        return original(args, kwargs)

    def begin_bytecode(self, original: Call, capture: Any) -> Any:
        self._compiler.begin(hidden=True)
        return original(capture)

    def end_bytecode(self, original: Call, capture: Any, error_type: Any, *error: Any) -> None:
        original(capture, error_type, *error)
        self._compiler.end()
        if error_type is None:
            args, kwargs = self._arguments
            owner = args[0] if args and isinstance(args[0], nn.Cell) else None
            written = (args if owner is None else args[1:], kwargs)
            self._report(_name(capture.fn.__name__, owner), lambda: capture.ret, written)

    def _report(
        self, name: str, call: Callable[[], Any], written: tuple[Args, Kwargs], is_user_code: bool = True
    ) -> Any:
        if self._compiler.running:
            return call()
        if is_user_code:
            self._compiler.warn_hidden(name)
        return self._observer.call_api(Api("Jit", name, at_every_level=is_user_code), lambda *_, **__: call(), *written)


def _name(function: str, owner: Any) -> str:
    return type(owner).__name__ if owner is not None and function == "construct" else function
