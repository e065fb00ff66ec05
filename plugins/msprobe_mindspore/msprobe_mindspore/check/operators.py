"""Run the ops of MindSpore and MindTorch again."""

import inspect
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from types import FunctionType, MethodDescriptorType
from typing import Any

import mindspore as ms
import numpy as np

from msprobe_core.check.reference.operators import Function, Operators, Seeds, parse_device
from msprobe_core.errors import MsprobeError
from msprobe_core.numerics.dtypes import Array, numpy_dtype
from msprobe_mindspore.internals import tracking
from msprobe_mindspore.tensors import MindSporeTensors

_NAMESPACES = {
    "mindspore": {
        "Functional": "mindspore.ops",
        "Mint": "mindspore.mint",
        "MintFunctional": "mindspore.mint.nn.functional",
    },
    "mindtorch": {"Torch": "msadapter", "Functional": "msadapter.nn.functional"},
}
_TARGETS = {"cpu": "CPU", "npu": "Ascend", "ascend": "Ascend", "cuda": "GPU", "gpu": "GPU"}
_PROPERTIES = ("T", "mT", "H", "mH")
_NAME = re.compile(r"[A-Za-z]\w*|__[a-z]+__")


class MindSporeOperators(Operators):
    """It finds any function of the op namespaces. The check asks only for those that have a reference."""

    def __init__(self, framework: str, device: str) -> None:
        self._namespaces = {prefix: import_module(module) for prefix, module in _NAMESPACES[framework].items()}
        self.tensors = MindSporeTensors()
        self.device = _choose_device(device)

    def find(self, prefix: str, op: str, defaults: Mapping[str, Any]) -> Function | None:
        if not _NAME.fullmatch(op):
            return None
        if prefix == "Primitive":
            return _primitive(op, defaults)
        if prefix == "Tensor" and op in _PROPERTIES:
            return lambda tensor: getattr(tensor, op)
        func = getattr(ms.Tensor if prefix == "Tensor" else self._namespaces.get(prefix), op, None)
        return func if isinstance(func, FunctionType | MethodDescriptorType) else None

    def tensor(self, array: Array, dtype: str, like: Any = None) -> Any:
        if dtype == "bfloat16":  # NumPy's is not MindSpore's
            return ms.Tensor(np.array(array, np.float32, order="C"), ms.bfloat16)
        return ms.Tensor(np.array(array, numpy_dtype(dtype), order="C"))

    def dtype(self, name: str) -> Any:
        if not isinstance(dtype := getattr(ms, "bool_" if name == "bool" else name, None), ms.dtype.Type):
            raise TypeError(f"MindSpore has no dtype {name}")
        return dtype

    def convert(self, tensor: Any, dtype: str, like: Any = None) -> Any:
        return ms.ops.cast(tensor, self.dtype(dtype))

    def assign(self, target: Any, source: Any) -> None:
        target.copy_(source)

    def differentiate(self, func: Function, inputs: list[Any], seeds: Seeds) -> tuple[list[Any], list[Any]]:
        parts: list[Any] = []

        def weighted(*tracked: Any) -> Any:
            """Its gradient at each part is that part's seed."""
            parts.extend(func(*tracked))
            wide = ms.float64 if any(tensor.dtype == ms.float64 for tensor in tracked) else ms.float32
            terms = [
                ms.ops.sum(ms.ops.mul(ms.ops.cast(part, wide), ms.ops.cast(seed, wide)))
                for part, seed in zip(parts, seeds(parts))
                if seed is not None
            ]
            return ms.ops.addn(terms) if terms else ms.Tensor(0.0)

        with tracking(True):
            gradients = ms.grad(weighted, tuple(range(len(inputs))))(*inputs)
        return parts, list(gradients) if isinstance(gradients, tuple) else [gradients]

    @contextmanager
    def isolated(self) -> Iterator[None]:
        state = ms.get_rng_state()
        try:
            with tracking(False):
                yield
        finally:
            ms.set_rng_state(state)


def _primitive(name: str, attributes: Mapping[str, Any]) -> Function | None:
    kind = getattr(ms.ops, name, None) or getattr(ms.ops.auto_generate, name, None)
    if not (inspect.isclass(kind) and issubclass(kind, ms.ops.Primitive)):
        return None
    known = inspect.signature(kind.__init__).parameters
    given = {
        key: tuple(value) if isinstance(value, list) else value for key, value in attributes.items() if key in known
    }
    primitive: Any = kind(**given)
    return primitive


def _choose_device(wanted: str) -> str:
    """A process has one device, which `auto` leaves as it is."""
    kind, index = parse_device(wanted)
    present = ms.get_context("device_target")
    target = present if kind == "auto" else _TARGETS.get(kind, kind)
    try:
        if target != present or index:
            ms.set_device(target, int(index) if index else None)
    except (ValueError, RuntimeError) as error:
        raise MsprobeError(f"The device {wanted} cannot be used ({error}). Choose another with -d.") from None
    return str(target).lower()
