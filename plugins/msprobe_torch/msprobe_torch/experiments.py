"""Substitute values and write weights in PyTorch."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np
import torch

from msprobe_core.numerics.dtypes import Array
from msprobe_core.record.experiments import Experiments, OnGradient
from msprobe_torch import compiler, seeding
from msprobe_torch.unwrapping import unobserved


class _Substitute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Any, values: Array, on_gradient: OnGradient) -> Any:
        ctx.on_gradient = on_gradient
        ctx.set_materialize_grads(False)
        return _like(tensor, values)

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple[Any, None, None]:
        values = None if gradient is None else ctx.on_gradient(gradient)
        with torch._C.DisableTorchFunction():
            return gradient if values is None else _like(gradient, values), None, None


class TorchExperiments(Experiments):
    def tensor(self, values: Array, beside: Any = None) -> Any:
        return _on_host(values).to("cpu" if beside is None else beside.device, copy=True)

    def substitute(self, tensor: Any, values: Array, on_gradient: OnGradient) -> Any:
        return _Substitute.apply(tensor, values, on_gradient)

    def write(self, weight: Any, values: Array) -> None:
        weight.data.copy_(_on_host(values))  # past the version counter: a graph that the user holds stays valid

    def differentiate(
        self, run: Callable[..., Any], inputs: Sequence[Any], parameters: Sequence[Any]
    ) -> Sequence[Any | None]:
        leaves = [tensor.detach().requires_grad_() for tensor in inputs]
        held = [parameter.grad for parameter in parameters]
        try:
            for parameter in parameters:
                parameter.grad = None
            with torch._C.DisableTorchFunction():
                copies = [leaf.clone() for leaf in leaves]  # a model may write to its input, but not to a leaf
            loss = run(*copies)
            if loss is not None and loss.requires_grad:
                loss.backward()  # `autograd.grad` would fail on reentrant checkpoints
            return [tensor.grad for tensor in (*leaves, *parameters)]
        finally:
            for parameter, gradient in zip(parameters, held):
                parameter.grad = gradient

    @contextmanager
    def preserving(self, model: Any) -> Iterator[None]:
        held = [(module, module.training, dict(module._buffers)) for module in model.modules()]
        devices = {tensor.device for tensor in model.parameters() if tensor.device.type not in ("cpu", "meta")}
        device_type = next((device.type for device in devices), "cpu")
        try:
            with torch.random.fork_rng(list(devices), device_type=device_type):
                yield
        finally:
            for module, training, buffers in held:
                module.training = training
                module._buffers.clear()
                module._buffers.update(buffers)

    def seed(self, seed: int) -> None:
        seeding.seed_generators(seed)

    def without_dropout(self) -> AbstractContextManager[Any]:
        return seeding.without_dropout()

    def constants(self, module: Any) -> Collection[str]:
        return module._non_persistent_buffers_set

    def uncompiled(self, model: Any) -> Any:
        return compiler.running_eagerly(model)


def _on_host(values: Array) -> Any:
    """By its bytes, since PyTorch does not know NumPy's bfloat16 and float8."""
    dtype = getattr(torch, values.dtype.name)
    if not values.size:
        return torch.empty(values.shape, dtype=dtype)
    raw = np.require(values, requirements=["C", "W"]).reshape(-1).view(np.uint8)
    return torch.from_numpy(raw).view(dtype).reshape(values.shape)


def _like(tensor: Any, values: Array) -> Any:
    """With the tensor's strides, which decide what kernels run and what views can be taken."""
    with unobserved():
        return torch.empty_like(tensor).copy_(_on_host(values))
