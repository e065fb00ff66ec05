"""Find every value in what a model returns or keeps, whatever holds it."""

import enum
from collections.abc import Iterable, Mapping, Set
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np

from msprobe_core.experiment.state import objects
from msprobe_core.numerics.dtypes import Array
from msprobe_core.record.backend import HookManager
from msprobe_core.record.values.nested import are_several


class ResultLeaf(NamedTuple):
    """One result of a pass."""

    values: Array | None = None
    """Those of a tensor, an array, a number or a list of numbers."""
    plain: Any = None
    """Any other value, such as a string."""
    has_gradient: bool | None = None
    """None where that was not asked, or has no meaning."""
    in_cache: bool = False
    """Whether it is part of an object that keeps keys and values for later calls."""
    is_tensor: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return () if self.values is None else self.values.shape


Leaves = dict[str, ResultLeaf]


class LeafFinder:
    """Collects tensors and other values by path. None is no value, and neither is a dtype, a device or a module."""

    def __init__(self, hooks: HookManager, skipped: Iterable[Any] = ()) -> None:
        self._hooks = hooks
        self._skipped = set(map(id, skipped))
        self._cached: set[str] = set()
        self.found: dict[str, Any] = {}

    def add_output(self, output: Any) -> None:
        """Under the paths that a record gives them, but that a list counts as a tuple."""
        is_several = type(output) is list or are_several(output)
        self.add(output, "output" if is_several and not _are_numbers(output) else "output.0")

    def add(self, value: Any, path: str, in_cache: bool = False) -> None:
        if value is None or id(value) in self._skipped or self._is_machinery(value):
            return
        parts = self._parts(value)
        if parts is None:
            self.found[path] = value
            if in_cache:
                self._cached.add(path)
            return
        self._skipped.add(id(value))  # ends a cycle
        for key, part in parts.items():
            self.add(part, f"{path}.{key}", in_cache or type(value).__name__.endswith("Cache"))
        self._skipped.remove(id(value))

    def tensors(self) -> dict[str, Any]:
        return {path: value for path, value in self.found.items() if isinstance(value, self._hooks.tensors.type)}

    def read(self, with_gradients: bool = False) -> Leaves:
        leaves = {}
        for path, value in self.found.items():
            leaf = self._read_tensor(value, with_gradients) if isinstance(value, self._hooks.tensors.type) else None
            leaves[path] = (leaf or _read_other(value))._replace(in_cache=path in self._cached)
        return leaves

    def _read_tensor(self, tensor: Any, with_gradients: bool) -> ResultLeaf:
        values, autograd = self._hooks.tensors.to_numpy(tensor), self._hooks.autograd
        if values is None:
            return ResultLeaf(plain=Unreadable(type(tensor).__name__))
        has_gradient = bool(autograd.edges(tensor)) if with_gradients and autograd is not None else None
        return ResultLeaf(values.copy(), has_gradient=has_gradient, is_tensor=True)

    def _is_machinery(self, value: Any) -> bool:
        if isinstance(value, tuple):  # a shape is a value
            return False
        is_storage = isinstance(value, np.dtype) or self._hooks.tensors.describe_other(value) is not None
        return is_storage or self._hooks.is_module(value)

    def _parts(self, value: Any) -> dict[Any, Any] | None:
        """None for a leaf."""
        if isinstance(value, self._hooks.tensors.type) or _are_numbers(value):
            return None
        if hasattr(type(value), "__array__"):
            array = np.asarray(value)
            return dict(enumerate(array.flat)) if array.dtype.kind in "OSU" and array.ndim else None
        if isinstance(value, FunctionType):
            return {"__name__": value.__name__, **objects.captured(value)}
        if isinstance(value, Set):
            return dict(enumerate(sorted(value, key=self._place_in_set)))
        parts = objects.parts(value)
        return parts if parts or isinstance(value, (Mapping, *objects.COLLECTIONS)) else None

    def _place_in_set(self, item: Any) -> tuple[float, str]:
        """A set orders tensors by their addresses, so their sizes stand in."""
        if not isinstance(item, self._hooks.tensors.type):
            return 0.0, repr(item)
        values = self._hooks.tensors.to_numpy(item)
        return (0.0, "") if values is None else (float(np.abs(values).astype(np.float64).sum()), "")


class Unreadable(NamedTuple):
    """Stands for an object whose content cannot be seen, such as an iterator."""

    kind: str


def _are_numbers(value: Any) -> bool:
    """Whether it is a plain sequence of numbers of one type, such as `tolist` gives."""
    if not isinstance(value, list | tuple) or hasattr(value, "_asdict"):
        return False
    return set(map(type, value)) in ({int}, {float}, {bool})


def _read_other(value: Any) -> ResultLeaf:
    if isinstance(value, enum.Enum):
        return ResultLeaf(plain=value.name)
    if isinstance(value, type):
        return ResultLeaf(plain=value.__name__)
    if isinstance(value, int | float | complex | list | tuple) or hasattr(type(value), "__array__"):
        values = np.array(value)
        return ResultLeaf(values) if values.dtype.kind not in "OSUMm" else ResultLeaf(plain=values.tolist())
    if any("__eq__" in vars(base) for base in type(value).__mro__[:-1]):
        return ResultLeaf(plain=value)
    if type(value) is object or objects.instance_dict(value) is not None:  # it has no attributes: a marker
        return ResultLeaf(plain=type(value).__name__)
    return ResultLeaf(plain=Unreadable(type(value).__name__))
