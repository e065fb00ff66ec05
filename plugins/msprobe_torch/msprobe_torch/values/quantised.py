"""Read the weights that PyTorch keeps packed, and run a copy of a quantised layer."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from msprobe_core.numerics.dtypes import Array
from msprobe_core.quantisation.layers import Affine
from msprobe_core.record.quantised.replica import Convolution, Replica

_CONVOLUTIONS = (torch.conv1d, torch.conv2d, torch.conv3d)


def packs_weight(module: Any) -> bool:
    """Whether its weight is a method, a quantised tensor, or a tensor that wraps narrow ones."""
    if callable(getattr(type(module), "weight", None)):
        return True
    return "weight" in module._parameters and _is_packed(module._parameters["weight"])  # TorchScript's have no `get`


def _is_packed(tensor: Any) -> bool:
    if tensor is None or not hasattr(tensor, "__tensor_flatten__"):
        return tensor is not None and tensor.is_quantized
    inner = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
    is_narrow = (isinstance(own, torch.Tensor) and (own.itemsize == 1 or own.dtype is torch.int32) for own in inner)
    return any(is_narrow) and hasattr(tensor, "dequantize")


def unpacked_weight(module: Any) -> Affine | None:
    if not packs_weight(module):
        return None
    with torch._C._EnableTorchFunction():
        weight, bias = (_called(getattr(module, name, None)) for name in ("weight", "bias"))
        try:
            return Affine(_floats(weight.dequantize()), None if bias is None else _floats(bias))
        except (NotImplementedError, RuntimeError):  # a layout that only its kernel reads
            return None


def _called(value: Any) -> Any:
    return value() if callable(value) else value


def _floats(tensor: Any) -> Array:
    return np.array(tensor.detach().float().cpu().numpy(), order="C")


class TorchReplica(Replica):
    """Each run has a new copy, since observers and caches change as a layer runs."""

    def __init__(self, module: Any, example: Any) -> None:
        self._module, self._example = module, example

    def __call__(self, rows: Array) -> Array:
        example = self._example
        given = torch.from_numpy(rows).to(example.device, example.dtype)
        return _floats(self._run(given[(None,) * (example.ndim - given.ndim)])).reshape(len(rows), -1)

    def convolution(self) -> tuple[Convolution, Array] | None:
        with _Convolutions() as seen:
            output = self._run(self._example)
        return (seen.calls[-1], _floats(output)) if seen.calls else None

    def _run(self, given: Any) -> Any:
        with torch._C._EnableTorchFunction(), torch.no_grad():
            # The copy shares the parameters and the codes, which are large and which no forward pass changes.
            held = (*self._module.parameters(), *(own for own in self._module.buffers() if not own.is_floating_point()))
            layer = copy.deepcopy(self._module, {id(tensor): tensor for tensor in held if tensor.ndim > 1})
            layer._forward_hooks.clear()
            return layer(given)


class _Convolutions(TorchFunctionMode):
    def __init__(self) -> None:
        self.calls: list[Convolution] = []

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **(kwargs or {}))
        if func in _CONVOLUTIONS:
            named = dict(zip(("input", "weight", "bias"), args)) | (kwargs or {})
            weight = named["weight"].dequantize() if _is_packed(named["weight"]) else named["weight"]
            affine = Affine(_floats(weight), None if named.get("bias") is None else _floats(named["bias"]))
            self.calls.append(Convolution(_floats(named["input"]), affine, _floats(output)))
        return output
