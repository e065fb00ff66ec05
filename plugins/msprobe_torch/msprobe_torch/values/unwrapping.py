"""Find the plain tensor that holds the values of an unusual one. Every use of the private API for that is here."""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from msgspec import to_builtins
from torch.utils._python_dispatch import _disable_current_modes

from msprobe_core.dump.entries import Entry
from msprobe_core.quantisation.activations import Steps

_DENSE_LIMIT = 1 << 26  # elements; a sparse tensor may be far too large to fill in
_NOTHING = nullcontext()
_functorch = torch._C._functorch

is_transformed = torch._C._are_functorch_transforms_active
"""Whether a transform of `torch.func` is running."""


def unobserved() -> AbstractContextManager[Any]:
    """Hides the recorder's own ops from autograd, transforms, and dispatch modes such as selective checkpointing's."""
    if torch._C._len_torch_dispatch_stack() or is_transformed():
        return _hidden()
    return torch.no_grad() if torch.is_grad_enabled() else _NOTHING


def without_dispatch_modes() -> AbstractContextManager[Any]:
    return _disable_current_modes() if torch._C._len_torch_dispatch_stack() else _NOTHING


@contextmanager
def _hidden() -> Iterator[None]:
    with torch.no_grad(), without_dispatch_modes(), torch._C._DisableFuncTorch():
        yield


def unwrap(tensor: Any) -> tuple[Any, Entry]:
    """A dense tensor with the values, or None if there are none; and what the entry should say of the original."""
    notes: Entry = {}
    while _functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    if _is_instance(tensor, "torch.distributed.tensor", "DTensor"):
        notes = _distribution(tensor)
        tensor = tensor._local_tensor
    if _is_instance(tensor, "torch.distributed._functional_collectives", "AsyncCollectiveTensor"):
        tensor = torch.ops._c10d_functional.wait_tensor(tensor.elem)
    if tensor.is_meta or _functorch.is_legacy_batchedtensor(tensor):
        return None, notes
    if tensor.is_nested:
        notes["layout"] = "nested"
        tensor = torch.cat([part.reshape(-1) for part in tensor.unbind()] or [torch.empty(0, dtype=tensor.dtype)])
    if not _has_values(tensor):
        return None, notes
    if tensor.layout is not torch.strided:
        notes["layout"] = str(tensor.layout).removeprefix("torch.")
        if tensor.numel() > _DENSE_LIMIT and not tensor.is_mkldnn:
            notes["global_shape"] = tuple(tensor.shape)
            tensor = (tensor.coalesce() if tensor.is_sparse else tensor).values()
        tensor = tensor.to_dense()
    if tensor.is_quantized:
        notes["quantised_as"] = str(tensor.dtype)
        if tensor.qscheme() is torch.per_tensor_affine:
            codes = torch.iinfo(tensor.dtype)
            notes["steps"] = to_builtins(
                Steps.of_integers(tensor.q_scale(), tensor.q_zero_point(), codes.min, codes.max)
            )
        tensor = tensor.dequantize()
    if tensor.dtype is torch.complex32:
        tensor = tensor.to(torch.complex64)
    return tensor.resolve_conj().resolve_neg(), notes


def _is_instance(tensor: Any, module: str, name: str) -> bool:
    return isinstance(tensor, getattr(sys.modules.get(module), name, ()))


def _has_values(tensor: Any) -> bool:
    if torch.nn.parameter.is_lazy(tensor) or _is_instance(tensor, "torch._subclasses", "FakeTensor"):
        return False
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        # A subclass that runs its own ops may count or log them, so it is only read where it has to be: on a device.
        return not tensor.is_cpu
    if tensor.layout is not torch.strided or not tensor.numel():
        return True
    return not tensor._is_zerotensor() and tensor.untyped_storage().nbytes() > 0  # FSDP frees a weight between uses


def _distribution(tensor: Any) -> Entry:
    def settings(placement: Any) -> Entry:
        return {key: getattr(placement, key) for key in ("dim", "reduce_op") if hasattr(placement, key)}

    return {
        "type": "torch.distributed.tensor.DTensor",
        "global_shape": tuple(tensor.shape),
        "device_mesh": tensor.device_mesh.mesh.tolist(),
        "placements": [{type(placement).__name__: settings(placement)} for placement in tensor.placements],
    }
