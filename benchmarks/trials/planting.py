"""Faults that fit any PyTorch module. Each is planted by `fault(module, size)`, where a size of 1 is gross."""

from collections.abc import MutableMapping
from functools import partial

import torch
from torch.utils._python_dispatch import TorchDispatchMode


def is_float_tensor(value):
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def with_first_tensor(output, change):
    """A module's output, with `change` applied to its first floating-point tensor."""
    if isinstance(output, MutableMapping):
        key = next(key for key, value in output.items() if is_float_tensor(value))
        output[key] = change(output[key])
        return output
    if isinstance(output, tuple | list):
        place = next(place for place, value in enumerate(output) if is_float_tensor(value))
        return type(output)([*output[:place], change(output[place]), *output[place + 1 :]])
    return change(output)


def _noise(like):
    return torch.randn(like.shape, generator=torch.Generator().manual_seed(0)).to(like.dtype)


def _in_output(change):
    """The fault is part of the module's own code, where a hook would run after it."""

    def plant(module, size):
        forward = module.forward
        module.forward = lambda *args, **kwargs: with_first_tensor(forward(*args, **kwargs), partial(change, size=size))

    return plant


def _scaled(x, size):
    return x * (1 + size)


def _shifted(x, size):
    return x + size * x.detach().square().mean().sqrt()


def _first_columns(x, share):
    return torch.arange(x.shape[-1]) < share * x.shape[-1]


def _permuted(x, size):
    return torch.where(_first_columns(x, size), x.roll(1, -1), x)


def _zeroed(x, size):
    return x.masked_fill(_first_columns(x, size / 4), 0)


def _one_token(x, size):
    rows = torch.arange(x.shape[:-1].numel()).view(*x.shape[:-1], 1)
    return torch.where(rows == rows.numel() // 3, x * (1 + size * _noise(x)), x)


class _WrongGradient(torch.autograd.Function):
    @staticmethod
    def forward(context, x, change):
        context.change = change
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return context.change(gradient), None


def _in_gradient(change):
    return _in_output(lambda x, size: _WrongGradient.apply(x, partial(change, size=size)))


class _NoisyProducts(TorchDispatchMode):
    """Below every Python API, so that the same op on equal inputs gives another result."""

    KERNELS = (torch.ops.aten.mm, torch.ops.aten.addmm, torch.ops.aten.bmm, torch.ops.aten.convolution)

    def __init__(self, size):
        super().__init__()
        self.size = size

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunction():
            result = function(*args, **(kwargs or {}))
            return result * (1 + self.size * _noise(result)) if function.overloadpacket in self.KERNELS else result


def noisy_kernel(module, size):
    forward = module.forward

    def faulty(*args, **kwargs):
        with _NoisyProducts(size):
            return forward(*args, **kwargs)

    module.forward = faulty


def corrupted_weight(module, size):
    weight = next(module.parameters(recurse=False)).data
    weight += size * weight.square().mean().sqrt() * _noise(weight)


IN_OUTPUT = {
    "scaled": _in_output(_scaled),
    "shifted": _in_output(_shifted),
    "permuted": _in_output(_permuted),
    "zeroed": _in_output(_zeroed),
    "one_token": _in_output(_one_token),
}
IN_GRADIENT = {"gradient_scaled": _in_gradient(_scaled), "gradient_zeroed": _in_gradient(_zeroed)}
