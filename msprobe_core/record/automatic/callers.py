"""What the stack says of a call that is made outside any call of a model."""

import inspect
import traceback
from types import FrameType
from typing import Any, NamedTuple

from msprobe_core.record.backend import HookManager
from msprobe_core.record.calls.module_tree import named_modules
from msprobe_core.record.values.encoder import tensors_in

_NOT_RUNNING = ("_", "load", "save")  # private methods, and those whose tensors are a checkpoint


class Method(NamedTuple):
    """A running method of a module."""

    module: Any
    frame: FrameType


def module_methods(hooks: HookManager, frame: FrameType) -> list[Method]:
    """Outermost first."""
    methods = (outer for outer, _ in traceback.walk_stack(frame) if outer.f_code.co_varnames[:1] == ("self",))
    found = (Method(outer.f_locals.get("self"), outer) for outer in methods)
    return [method for method in found if hooks.is_module(method.module)][::-1]


def method_around(hooks: HookManager, module: Any, frame: FrameType) -> Method | None:
    """The outermost method, such as `generate`, of a larger model that `module` is a part of."""
    larger = (method for method in module_methods(hooks, frame) if hooks.unwrap(method.module) is not module)
    return next((m for m in larger if any(part is module for _, part in named_modules(hooks, m.module))), None)


def runs_model(hooks: HookManager, method: Method) -> bool:
    """Whether it is a public method of the program's that was given a tensor, unlike those that build a model."""
    code, given = method.frame.f_code, method.frame.f_locals
    if not code.co_name.isidentifier() or code.co_name.startswith(_NOT_RUNNING):
        return False
    if code.co_filename.startswith(hooks.library_paths()) and code.co_name not in ("forward", "construct"):
        return False
    positional, *starred = inspect.getargs(code)
    return bool(tensors_in(hooks.tensors, [given.get(name) for name in (*positional[1:], *starred) if name]))


def loads_weights(method: Method) -> bool:
    """The methods that it calls are given tensors too, and run no model."""
    return "load" in method.frame.f_code.co_name.split("_") or method.frame.f_code.co_name.endswith("loader")


def is_inside(packages: tuple[str, ...], frame: FrameType) -> bool:
    return any(str(outer.f_globals.get("__name__")).startswith(packages) for outer, _ in traceback.walk_stack(frame))


def is_running(wanted: FrameType, frame: FrameType | None) -> bool:
    while frame is not None and frame is not wanted:
        frame = frame.f_back
    return frame is not None
