"""Name modules by their path in the model, storing nothing on them."""

import weakref
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple

from msprobe_core.dump.entries import encodable
from msprobe_core.errors import MsprobeError
from msprobe_core.record.backend import HookManager


class ModulePath(NamedTuple):
    module: weakref.ref[Any]
    """Weak, since the program may be done with a model before the run ends."""
    path: str
    label: str
    """How its records' names begin, such as `Module.h.0.ln_1.LayerNorm`."""
    is_root: bool


class ParameterPath(NamedTuple):
    module: str
    path: str


def as_models(hooks: HookManager, model: Any) -> dict[str, Any]:
    """The user's `model` argument, by path: a module has the empty path, and those of a list have their index."""
    if hooks.is_module(model):
        return {"": model}
    if isinstance(model, list | tuple) and all(map(hooks.is_module, model)):
        return {str(index): item for index, item in enumerate(model)}
    raise MsprobeError(
        f"`model` must be a {hooks.framework} module or a list of them, not {type(model).__name__}."
        " Check that the debugger was imported for the model's framework."
    )


def named_modules(hooks: HookManager, module: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """The module and all below it with their dotted paths. A module with two paths comes once, under the first."""
    pending, visited = [(path, module)], set()
    while pending:
        path, module = pending.pop()
        module = hooks.unwrap(module)
        if id(module) not in visited:
            visited.add(id(module))
            yield path, module
            pending += [(f"{path}.{name}" if path else name, child) for name, child in hooks.children(module)][::-1]


def has_weights(hooks: HookManager, module: Any) -> bool:
    """Whether an outermost module is a model, and not a loss or a transform of the data."""
    return any(hooks.parameters(inner) for _, inner in named_modules(hooks, module))


class ModuleTree:
    """The paths of the modules that are being recorded."""

    def __init__(self, hooks: HookManager) -> None:
        self._hooks = hooks
        self.places: dict[int, ModulePath] = {}
        self._found = 0

    def add_found(self, module: Any, caller: FrameType) -> None:
        """Add an outermost module that the user did not name. The first with weights is taken for the model."""
        if has_weights(self._hooks, module):
            self.add_model(self._owner(module, caller))

    def add_model(self, model: Any) -> None:
        """Under the empty path if it is the first, and else as `model1` and so on."""
        if id(self._hooks.unwrap(model)) not in self.places:
            self.add(model, f"model{self._found}" if self._found else "")
            self._found += 1

    def add(self, model: Any, root_path: str = "", is_root: bool = True) -> None:
        model = self._hooks.unwrap(model)
        for path, module in named_modules(self._hooks, model, root_path):
            self.places.setdefault(id(module), self.place(module, path, is_root and module is model))

    def place(self, module: Any, path: str, is_root: bool = False) -> ModulePath:
        path, places, key = encodable(path), self.places, id(module)
        label = ".".join(filter(None, (self._hooks.module_prefix, path, type(module).__name__)))
        return ModulePath(weakref.ref(module, lambda _: places.pop(key, None)), path, label, is_root)

    def parameters(self) -> dict[int, ParameterPath]:
        """By id. A parameter that modules share has the first of its paths."""
        found: dict[int, ParameterPath] = {}
        for place in list(self.places.values()):
            for name, value in self._hooks.parameters(place.module()).items():
                path = encodable(f"{place.path}.{name}" if place.path else name)
                found.setdefault(id(value), ParameterPath(place.path, path))
        return found

    def _owner(self, module: Any, frame: FrameType | None) -> Any:
        """A model that was entered by another method than a call, such as `generate`, is found on the stack."""
        while frame is not None:
            if frame.f_code.co_varnames[:1] == ("self",):
                outer = frame.f_locals.get("self")
                if self._hooks.is_module(outer) and any(module is m for _, m in named_modules(self._hooks, outer)):
                    module = outer
            frame = frame.f_back
        return module
