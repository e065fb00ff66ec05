"""Substitute values and write weights in PyTorch."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np
import torch

from msprobe_core.numerics.dtypes import Array
from msprobe_core.record.experiments import Experiments, OnGradient
from msprobe_torch import exported, seeding
from msprobe_torch.experiments import compile_stages
from msprobe_torch.experiments.strides import has_plain_memory, strided, strided_like
from msprobe_torch.values.unwrapping import unobserved

_SPARSE = (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc)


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
    generator_types = (torch.Generator,)

    def tensor(self, values: Array, beside: Any = None) -> Any:
        return _on_host(values).to("cpu" if beside is None else beside.device, copy=True)

    def as_module(self, model: Any) -> Any:
        return exported.as_modules(model) if isinstance(model, torch.export.ExportedProgram) else model

    def substitute(self, tensor: Any, values: Array, on_gradient: OnGradient) -> Any:
        return _Substitute.apply(tensor, values, on_gradient)

    def write(self, weight: Any, values: Array) -> None:
        with torch.inference_mode(weight.is_inference()):
            weight.data.copy_(_on_host(values))  # past the version counter: a graph that the user holds stays valid

    def differentiate(
        self, run: Callable[..., Any], inputs: Sequence[Any], parameters: Sequence[Any]
    ) -> Sequence[Any | None]:
        with torch._C.DisableTorchFunction():
            leaves = [tensor.detach().requires_grad_() for tensor in inputs]
            copies = list(map(_writable_copy, leaves))
        held = [parameter.grad for parameter in parameters]
        try:
            for parameter in parameters:
                parameter.grad = None
            loss = run(*copies)
            if loss is not None and loss.requires_grad:
                loss.backward()  # `autograd.grad` would fail on reentrant checkpoints
            return [tensor.grad for tensor in (*leaves, *parameters)]
        finally:
            for parameter, gradient in zip(parameters, held):
                parameter.grad = gradient

    def backward_passes(self, run: Callable[..., Iterator[Any]], inputs: Sequence[Any]) -> None:
        leaves = [tensor.requires_grad_() for tensor in inputs]
        for scalar in run(*leaves):
            if scalar is not None and scalar.requires_grad:
                torch.autograd.grad(scalar, leaves, retain_graph=True, allow_unused=True)

    @contextmanager
    def preserving(self, model: Any) -> Iterator[None]:
        devices = {tensor.device for tensor in model.parameters() if tensor.device.type not in ("cpu", "meta")}
        device_type = next((device.type for device in devices), "cpu")
        is_tracking = torch.is_grad_enabled()  # Ctrl-C may strike between the two halves of a `no_grad`
        with torch.random.fork_rng(list(devices), device_type=device_type), torch.set_grad_enabled(is_tracking):
            yield

    def hold(self, tensor: Any) -> Callable[[], None]:
        kind, is_leaf, is_tracked = type(tensor), tensor.is_leaf, tensor.requires_grad
        gradient: Any = tensor.grad if is_leaf else None
        is_accumulated = gradient is not None and not isinstance(tensor, torch.nn.Parameter)
        values = gradient.clone() if is_accumulated else None  # `differentiate` sets those of parameters aside
        with torch._C.DisableTorchFunction():
            memory = tensor.data if has_plain_memory(tensor) or torch.nn.parameter.is_lazy(tensor) else None

        def restore() -> None:
            if memory is not None and _place(tensor.data) != _place(memory):
                tensor.data = memory
            if type(tensor) is not kind:  # a lazy parameter
                tensor.__class__ = kind
            if is_leaf and not tensor.is_leaf and tensor._base is None:  # a write has tied it to the pass's graph
                tensor.detach_()
            if is_leaf and tensor.is_leaf:
                if tensor.requires_grad != is_tracked:
                    tensor.requires_grad = is_tracked
                if tensor.grad is not gradient:
                    tensor.grad = gradient
                if values is not None:
                    gradient.data.copy_(values)

        return restore

    def is_writable(self, tensor: Any) -> bool:
        if torch.nn.parameter.is_lazy(tensor) or tensor.layout is not torch.strided or tensor.is_nested:
            return False
        return not tensor.is_quantized and all(step or size < 2 for size, step in zip(tensor.shape, tensor.stride()))

    def laid_out(self, tensor: Any, strides: Sequence[int], original: Any) -> Any:
        if not isinstance(original, torch.Tensor):
            return strided(tensor, strides)
        if original.is_nested or original.is_quantized or original.layout is not torch.strided:
            dtype = original.dtype if original.is_quantized else tensor.dtype
            return original.detach().to(tensor.device, dtype, copy=True)
        return strided_like(tensor, original)

    @contextmanager
    def tracking(self) -> Iterator[None]:
        with torch.inference_mode(False), torch.enable_grad():
            yield

    def can_differentiate(self, parameter: Any) -> bool:
        return not parameter.data.is_inference()

    def seed(self, seed: int) -> None:
        seeding.seed_generators(seed)

    def without_dropout(self) -> AbstractContextManager[Any]:
        return seeding.without_dropout()

    def without_autocast(self, beside: Any) -> AbstractContextManager[Any]:
        return torch.autocast("cpu" if beside is None else beside.device.type, enabled=False)

    def constants(self, module: Any) -> Collection[str]:
        return module._non_persistent_buffers_set

    def uncompiled(self, model: Any) -> Any:
        return compile_stages.running_eagerly(model)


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
        if tensor.layout in _SPARSE:
            return _on_host(values).to(tensor.device, tensor.dtype).to_sparse(layout=tensor.layout)
        if tensor.is_quantized and tensor.qscheme() is torch.per_tensor_affine:  # `copy_` takes few of its layouts
            floats = _on_host(values).to(tensor.device, torch.float32)
            return torch.quantize_per_tensor(floats, tensor.q_scale(), tensor.q_zero_point(), tensor.dtype)
        if tensor.is_quantized:
            return torch.empty_like(tensor, memory_format=torch.contiguous_format).copy_(_on_host(values).float())
        return strided_like(torch.empty_like(tensor).copy_(_on_host(values)), tensor)


def _writable_copy(leaf: Any) -> Any:
    """A model may write to its input, but not to a leaf."""
    if not has_plain_memory(leaf):
        return leaf.clone()
    if 0 in leaf.stride():  # it is expanded, so nothing can write to it
        return leaf
    return strided_like(leaf.detach().clone(), leaf).copy_(leaf)


def _place(tensor: Any) -> tuple[Any, ...]:
    with torch._C.DisableTorchFunction():  # a lazy tensor refuses to tell
        return tensor.untyped_storage()._cdata, tensor.storage_offset(), tensor.size(), tensor.stride(), tensor.dtype
