"""Read PyTorch's tensors without changing them."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cache, lru_cache
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from msprobe_core.dump.entries import Entry
from msprobe_core.numerics.dtypes import Array, canonical_dtype, numpy_dtype
from msprobe_core.numerics.sampling import sample_of
from msprobe_core.numerics.summary import NATIVE_KINDS, Detail, Scanner, Summary, memory_scanner, summarise
from msprobe_core.record.backend import Tensors
from msprobe_torch.accelerator.summaries import DTYPES, DeviceSummaries, in_base_format, is_capturing, refuse_capture
from msprobe_torch.calls import collectives
from msprobe_torch.values.unwrapping import unobserved, unwrap

_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
_KINDS = {getattr(torch, name): kind for name, kind in NATIVE_KINDS.items()}
# `data_ptr` would make a tensor that shares its memory until the first write take a copy.
_address = getattr(torch.Tensor, "const_data_ptr", torch.Tensor.data_ptr)
_LARGEST_OFFSET = 1 << 44  # bytes into a storage


class TorchTensors(Tensors):
    type = torch.Tensor
    file_suffix = ".pt"

    def __init__(self) -> None:
        self._on_device = DeviceSummaries()
        self.devices_used: dict[str, None] = {}
        """The accelerators that tensors were on."""

    def read(self, tensor: Any) -> tuple[Entry, Any]:
        return self.read_in_detail(tensor, Detail.NONE)

    def read_in_detail(self, tensor: Any, detail: Detail) -> tuple[Entry, Any]:
        if type(tensor) in _PLAIN_TYPES and tensor.is_cpu and not tensor.is_neg():
            try:
                description, scan = _plan(tensor.dtype, tensor.shape, tensor.stride(), tensor.requires_grad, detail)
                address = _address(tensor)
            except (RuntimeError, KeyError, TypeError):  # empty, nested, sparse, wrapped, or of a rare dtype
                pass
            else:
                if (address > _LARGEST_OFFSET or _has_memory(tensor)) and (summary := scan(address)):
                    return description, summary
        with unobserved():
            refuse_capture(tensor.device)
            values, notes = unwrap(tensor)
            return _describe(tensor, values, notes), self._summarise(values, detail)

    def describe(self, tensor: Any) -> Entry:
        if type(tensor) in _PLAIN_TYPES and tensor.is_cpu:
            with suppress(RuntimeError, KeyError, TypeError):  # as in `read_in_detail`
                _address(tensor)  # a wrapped one has none
                return dict(_plan(tensor.dtype, tensor.shape, tensor.stride(), tensor.requires_grad, Detail.NONE)[0])
        with unobserved():
            return _describe(tensor, *unwrap(tensor))

    def summarise(self, tensor: Any) -> Any:
        return self.read(tensor)[1]

    def summarise_sample(self, tensor: Any) -> Any:
        with unobserved():
            refuse_capture(tensor.device)
            values = tensor if _is_ordinary(tensor) else unwrap(tensor)[0]
            return None if values is None else self.summarise(sample_of(in_base_format(values)))

    def fetch(self, tokens: Sequence[Any]) -> list[Summary]:
        with unobserved():
            return self._on_device.fetch(tokens)

    def can_fetch(self) -> bool:
        return not any(is_capturing(torch.device(name)) for name in self.devices_used)

    def to_numpy(self, tensor: Any) -> Array | None:
        if _is_ordinary(tensor):
            return _as_array(tensor)
        with unobserved():
            refuse_capture(tensor.device)
            values = unwrap(tensor)[0]
            return None if values is None else _as_array(values.cpu())

    def describe_other(self, value: Any) -> Entry | None:
        if isinstance(value, torch.Size):
            return {"type": "torch.Size", "value": [int(size) for size in value]}
        if isinstance(value, torch.memory_format):
            return {"type": "torch.memory_format", "format": str(value).removeprefix("torch.")}
        if isinstance(value, torch.dtype | torch.device | torch.layout):
            return {"type": f"torch.{type(value).__name__}", "value": str(value)}
        return collectives.describe(value)

    def _summarise(self, values: Any, detail: Detail) -> Any:
        if values is None or not values.numel():
            return None
        if not values.is_cpu:
            self.devices_used[str(values.device)] = None
            if values.dtype in DTYPES:
                return self._on_device.begin(values, detail)
        array = _as_array(values.cpu())
        return None if array is None else summarise(array, detail)


@lru_cache(maxsize=4096)
def _plan(dtype: Any, shape: Any, strides: Any, requires_grad: bool, detail: Detail) -> tuple[Entry, Scanner]:
    """All that is the same for ordinary tensors of one layout. Raises KeyError if the kernel cannot read them."""
    if not shape.numel():
        raise KeyError(shape)
    description = {"type": "torch.Tensor", "dtype": str(dtype), "shape": tuple(shape), "requires_grad": requires_grad}
    return description, memory_scanner(_KINDS[dtype], tuple(shape), strides, detail)


def _has_memory(tensor: Any) -> bool:
    """The address in a storage that was freed is only the tensor's offset."""
    return _address(tensor) not in (0, tensor.storage_offset() * tensor.itemsize)


def _is_ordinary(tensor: Any) -> bool:
    """Whether its values lie in the host's memory as its strides say."""
    if type(tensor) not in _PLAIN_TYPES or not tensor.is_cpu or tensor.is_neg() or tensor.dtype not in _KINDS:
        return False
    try:
        return bool(tensor.shape.numel()) and _has_memory(tensor)
    except (RuntimeError, TypeError):
        return False


def _describe(tensor: Any, values: Any, notes: Entry) -> Entry:
    shape: Sequence[Any] = ()
    with suppress(RuntimeError):  # a lazy module's parameter has no shape yet
        shape = (tensor if values is None else values).shape
    return {
        "type": "torch.Tensor",
        "dtype": str((tensor if values is None else values).dtype),
        "shape": tuple(shape) if all(type(size) is int for size in shape) else (),  # a traced size has no value
        "requires_grad": tensor.requires_grad,
        **notes,
    }


@cache
def _numpy_dtype(dtype: Any) -> np.dtype[Any]:
    return numpy_dtype(canonical_dtype(str(dtype)))


def _as_array(tensor: Any) -> Array | None:
    """A view of a host tensor. `Tensor.numpy` would forbid the program to resize this storage ever again."""
    try:
        dtype = _numpy_dtype(tensor.dtype)
    except TypeError:  # packed bits, such as float4_e2m1fn_x2
        return None
    if not tensor.numel():
        return np.empty(tensor.shape, dtype)
    interface = {
        "version": 3,
        "data": (_address(tensor), True),
        "typestr": f"|V{dtype.itemsize}",
        "shape": tuple(tensor.shape),
        "strides": None if tensor.is_contiguous() else tuple(step * dtype.itemsize for step in tensor.stride()),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=tensor)).view(dtype)
