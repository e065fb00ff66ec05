"""Give a tensor the strides of another. They decide which kernels run, and a faulty kernel may ignore them."""

from collections.abc import Sequence
from typing import Any

import torch

from msprobe_torch.values.unwrapping import is_transformed


def has_plain_memory(tensor: Any) -> bool:
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout is torch.strided
    return is_plain and not (tensor.is_nested or tensor.is_quantized or tensor.is_meta or is_transformed())


def strided_like(tensor: Any, model: Any) -> Any:
    return strided(tensor, model.stride(), model.storage_offset()) if has_plain_memory(model) else tensor


def strided(tensor: Any, strides: Sequence[int], offset: int = 0) -> Any:
    """The values with these strides, and zeros in the gaps. It is `tensor` itself if they cannot lie that way."""
    if not tensor.numel() or min(strides, default=0) < 0 or (tuple(strides) == tensor.stride() and not offset):
        return tensor
    span = 1 + sum((size - 1) * step for size, step in zip(tensor.shape, strides))
    offset = offset if offset <= span else span  # a batch may be a slice from the end of a whole data set
    result = tensor.new_empty(0).set_(tensor.new_zeros(offset + span).untyped_storage(), offset, tensor.shape, strides)
    distinct = tuple(slice(None) if step else slice(1) for step in strides)
    result[distinct].copy_(tensor[distinct])
    may_overlap = 0 in strides or span < tensor.numel()
    return tensor if may_overlap and not torch.equal(result, tensor) else result
