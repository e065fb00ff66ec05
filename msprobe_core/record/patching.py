"""Replace an attribute for a while, where a framework offers no hook."""

import functools
import inspect
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from importlib.machinery import ModuleSpec
from types import ClassMethodDescriptorType, FunctionType, SimpleNamespace
from typing import Any

_ABSENT = object()


@contextmanager
def patched(owner: Any, name: str, around: Callable[..., Any]) -> Iterator[None]:
    """Route calls of `owner.name` through `around(original, *args, **kwargs)`.

    Patches may end in any order, and a reference taken meanwhile keeps working: an ended patch only passes calls on.
    """
    before = vars(owner).get(name, _ABSENT)
    kind, original = _unbound(owner, name)
    live = True

    @functools.wraps(original, updated=())
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs) if live else original(*args, **kwargs)

    installed: Any = kind(wrapper) if kind else wrapper
    setattr(owner, name, installed)
    try:
        yield
    finally:
        live = False
        installed.msprobe_replaced = before
        top = current = vars(owner).get(name)
        while "msprobe_replaced" in getattr(current, "__dict__", ()):
            current = current.msprobe_replaced
        if current is _ABSENT:
            delattr(owner, name)
        elif current is not top:
            setattr(owner, name, current)


@contextmanager
def patched_in_place(function: FunctionType, around: Callable[..., Any]) -> Iterator[None]:
    """Like `patched`, for a function without a closure that others hold already, as after `from module import f`.

    The function stays the same object. Its code is exchanged for a call of a copy, and that call is patched.
    """
    detour = (function.__kwdefaults__ or {}).get("msprobe_detour") or _begin_detour(function)
    try:
        with patched(detour, "call", around):
            yield
    finally:
        if detour.call is detour.copy:
            function.__code__, function.__kwdefaults__ = detour.copy.__code__, detour.copy.__kwdefaults__
            del vars(function)["__wrapped__"]


def _begin_detour(function: FunctionType) -> SimpleNamespace:
    code = function.__code__
    copy = FunctionType(code, function.__globals__, function.__name__, function.__defaults__)
    copy.__kwdefaults__, copy.__annotations__ = function.__kwdefaults__, function.__annotations__
    detour = SimpleNamespace(copy=copy, call=copy)
    vars(function)["__wrapped__"] = copy  # for `inspect.signature`
    # The defaults come before the code that needs them, since another thread may call it at any moment.
    function.__kwdefaults__ = {**(copy.__kwdefaults__ or {}), "msprobe_detour": detour}
    place = {"co_filename": code.co_filename, "co_name": code.co_name, "co_firstlineno": code.co_firstlineno}
    function.__code__ = _take_detour.__code__.replace(**place)  # type: ignore[arg-type]
    return detour


def _take_detour(*args: Any, msprobe_detour: SimpleNamespace, **kwargs: Any) -> Any:
    return msprobe_detour.call(*args, **kwargs)


def subclasses(base: type) -> list[type]:
    """The class and all that derive from it."""
    kinds = [base]
    for kind in kinds:
        kinds += kind.__subclasses__()
    return kinds


def _unbound(owner: Any, name: str) -> tuple[type | None, Any]:
    """The function behind an attribute, and the decorator that binds it in a class."""
    found = inspect.getattr_static(owner, name, None) if isinstance(owner, type) else None
    if isinstance(found, classmethod | staticmethod):
        return type(found), found.__func__
    if isinstance(found, ClassMethodDescriptorType):
        return classmethod, found
    return None, getattr(owner, name)


class ImportPatch(ExitStack):
    """While entered, routes the first import of some modules through `around(execute, module)`."""

    def __init__(self, names: Collection[str], around: Callable[..., None]) -> None:
        super().__init__()
        self._names = names
        self._around = around

    def __enter__(self) -> "ImportPatch":
        sys.meta_path.insert(0, self)
        self.callback(sys.meta_path.remove, self)
        return self

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self._names:
            return None
        later = (finder for finder in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(finder, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec is not None and hasattr(spec.loader, "exec_module"):
            self.enter_context(patched(spec.loader, "exec_module", self._around))
        return spec
