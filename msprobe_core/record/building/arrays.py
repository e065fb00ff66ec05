"""The backend of a runtime that hands over arrays. Nothing of it is observed."""

from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol, runtime_checkable

import numpy as np

from msprobe_core.dump.entries import Entry
from msprobe_core.numerics.dtypes import Array
from msprobe_core.record.backend import HookManager, Observer, Tensors


@runtime_checkable
class ConvertsToArray(Protocol):
    def __array__(self) -> Array: ...


class ArrayTensors(Tensors):
    type = ConvertsToArray

    def describe(self, tensor: Any) -> Entry:
        return {"type": "numpy.ndarray", "dtype": tensor.dtype.name, "shape": tensor.shape}

    def to_numpy(self, tensor: Any) -> Array:
        return np.asarray(tensor)


class ArrayHooks(HookManager):
    tensors = ArrayTensors()

    def __init__(self, framework: str, environment: Mapping[str, Any]) -> None:
        self.framework, self._environment = framework, environment

    def environment(self) -> dict[str, Any]:
        return dict(self._environment)

    def observe(self, observer: Observer, apis: bool) -> AbstractContextManager[None]:
        return nullcontext()

    def is_module(self, value: Any) -> bool:
        return False

    def children(self, module: Any) -> Iterable[tuple[str, Any]]:
        return ()

    def parameters(self, module: Any) -> Mapping[str, Any]:
        return {}
