"""The gradients of a definition, for the ops that are another op's backward pass."""

from collections.abc import Callable

import torch
from torch import Tensor


def pull_back(func: Callable[..., Tensor], grad: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
    """The gradients of `func(*inputs)`."""
    with torch.enable_grad():
        leaves = [tensor.detach().requires_grad_() for tensor in inputs]
        return tuple(torch.autograd.grad(func(*leaves), leaves, grad))
