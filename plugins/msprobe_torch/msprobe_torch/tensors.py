"""Read PyTorch's tensors without changing them."""

from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from msprobe_core.dump.entries import Entry
from msprobe_core.numerics.dtypes import Array, canonical_dtype, numpy_dtype
from msprobe_core.numerics.summary import NATIVE_KINDS, summarise_memory
from msprobe_core.record.backend import Tensors

_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
_KINDS = {getattr(torch, name): kind for name, kind in NATIVE_KINDS.items()}


class TorchTensors(Tensors):
    type = torch.Tensor
    file_suffix = ".pt"

    def describe(self, tensor: Any) -> Entry:
        return {
            "type": "torch.Tensor",
            "dtype": str(tensor.dtype),
            "shape": tuple(tensor.shape),
            "requires_grad": tensor.requires_grad,
        }

    def summarise(self, tensor: Any) -> Any:
        if not tensor.numel():
            return None
        kind = _KINDS.get(tensor.dtype)
        if kind is not None and _is_plain_host_memory(tensor):
            summary = summarise_memory(tensor.data_ptr(), kind, tensor.shape, tensor.stride())
            if summary is not None:
                return summary
        return super().summarise(tensor)

    def to_numpy(self, tensor: Any) -> Array | None:
        if tensor.is_meta:
            return None
        if not _is_plain_host_memory(tensor):
            tensor = tensor.detach().to_dense().cpu().resolve_conj().resolve_neg()
        dtype = numpy_dtype(canonical_dtype(str(tensor.dtype)))
        if not tensor.numel():
            return np.empty(tensor.shape, dtype)
        # `Tensor.numpy` would forbid the program to resize this storage ever again.
        interface = {
            "version": 3,
            "data": (tensor.data_ptr(), True),
            "typestr": f"|V{dtype.itemsize}",
            "shape": tuple(tensor.shape),
            "strides": tuple(stride * dtype.itemsize for stride in tensor.stride()),
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface, owner=tensor)).view(dtype)

    def describe_other(self, value: Any) -> Entry | None:
        if isinstance(value, torch.Size):
            return {"type": "torch.Size", "value": list(value)}
        if isinstance(value, torch.memory_format):
            return {"type": "torch.memory_format", "format": str(value).removeprefix("torch.")}
        if isinstance(value, torch.dtype | torch.device | torch.layout):
            return {"type": f"torch.{type(value).__name__}", "value": str(value)}
        return None


def _is_plain_host_memory(tensor: Any) -> bool:
    return (
        type(tensor) in _PLAIN_TYPES
        and tensor.is_cpu
        and tensor.layout is torch.strided
        and not (tensor.is_conj() or tensor.is_neg())
    )
