"""What the primitives inside MindSpore's layers compute, said in PyTorch.

Each definition takes the arguments that the primitive was made with, and then its operands.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from msprobe_core.check.calls.cases import Unjudgeable
from msprobe_core.check.reference.operators import Function
from msprobe_mindspore.check.definitions import bias_add, gather, reduction

Attributes = Mapping[str, Any]


def _need(attributes: Attributes, *names: str) -> list[Any]:
    if not set(names) <= attributes.keys():
        raise Unjudgeable("the arguments that the primitive was made with are not in the dump")
    if attributes.get("data_format", "NCHW") != "NCHW":
        raise Unjudgeable("its reference lacks that `data_format`")
    return [attributes[name] for name in names]


def _matmul(attributes: Attributes, a: Tensor, b: Tensor) -> Tensor:
    turn_a, turn_b = _need(attributes, "transpose_a", "transpose_b")
    return (a.mT if turn_a else a) @ (b.mT if turn_b else b)


def _layer_norm(attributes: Attributes, x: Tensor, gamma: Tensor, beta: Tensor) -> Tensor:
    axis, epsilon = _need(attributes, "begin_norm_axis", "epsilon")
    return functional.layer_norm(x, x.shape[axis:], eps=epsilon) * gamma + beta


def _batch_norm(
    attributes: Attributes, x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, variance: Tensor
) -> Tensor:
    training, epsilon = _need(attributes, "is_training", "epsilon")
    return functional.batch_norm(x, mean.detach(), variance.detach(), scale, bias, training, eps=epsilon)


def _pair(value: Any) -> tuple[int, ...]:
    return (value, value) if isinstance(value, int) else tuple(value[-2:])


def _padded(x: Tensor, mode: str, window: tuple[int, ...], stride: tuple[int, ...], fill: float) -> Tensor:
    """The mode `same` pads to ceil(size / stride) outputs, with the odd element at the end."""
    if mode.lower() != "same":
        return x
    totals = [
        max((-(-size // step) - 1) * step + extent - size, 0) for size, extent, step in zip(x.shape[2:], window, stride)
    ]
    return functional.pad(
        x, [side for total in reversed(totals) for side in (total // 2, total - total // 2)], value=fill
    )


def _conv2d(attributes: Attributes, x: Tensor, weight: Tensor) -> Tensor:
    mode, pad, stride, dilation, groups = _need(attributes, "pad_mode", "pad", "stride", "dilation", "group")
    if mode.lower() == "pad":
        top, bottom, left, right = (pad,) * 4 if isinstance(pad, int) else pad
        x = functional.pad(x, (left, right, top, bottom))
    window = tuple((size - 1) * gap + 1 for size, gap in zip(weight.shape[2:], _pair(dilation)))
    return functional.conv2d(
        _padded(x, mode, window, _pair(stride), 0), weight, None, _pair(stride), 0, _pair(dilation), groups
    )


def _max_pool(attributes: Attributes, x: Tensor) -> Tensor:
    mode, window, stride = _need(attributes, "pad_mode", "kernel_size", "strides")
    return functional.max_pool2d(
        _padded(x, mode, _pair(window), _pair(stride), -torch.inf), _pair(window), _pair(stride)
    )


def _along_axis(func: Function) -> Function:
    def apply(attributes: Attributes, x: Any) -> Any:
        (axis,) = _need(attributes, "axis")
        return func(x, axis if isinstance(axis, int) else axis[0])

    return apply


def _reducing(func: Function) -> Function:
    return lambda attributes, x, axis=(): reduction(func)(x, axis, *_need(attributes, "keep_dims"))


def _plain(func: Function) -> Function:
    return lambda attributes, *operands: func(*operands)


_WITHOUT_ATTRIBUTES: dict[str, Function] = {
    **{
        name: getattr(torch, name.lower())
        for name in """Abs Add Cos Div Erf Exp Log Maximum Minimum Mul Neg Pow Reciprocal Reshape Rsqrt Sigmoid Sin Sqrt
        Square Sub Tanh Tile""".split()
    },
    "BiasAdd": bias_add,
    "Dense": functional.linear,
    "ExpandDims": torch.unsqueeze,
    "Flatten": lambda x: x.flatten(1),
    "GeLU": lambda x: functional.gelu(x, approximate="tanh"),
    "RealDiv": torch.div,
    "ReLU": torch.relu,
    "Select": torch.where,
    "SiLU": functional.silu,
    "Transpose": torch.permute,
}
_PRIMITIVES: dict[str, Function] = {
    **{name: _plain(func) for name, func in _WITHOUT_ATTRIBUTES.items()},
    "BatchMatMul": _matmul,
    "BatchNorm": _batch_norm,
    "Concat": _along_axis(torch.cat),
    "Conv2D": _conv2d,
    "Gather": lambda attributes, x, indices, axis: gather(x, indices, axis, attributes.get("batch_dims", 0)),
    "LayerNorm": _layer_norm,
    "LogSoftmax": _along_axis(torch.log_softmax),
    "MatMul": _matmul,
    "MaxPool": _max_pool,
    "ReduceMax": _reducing(torch.amax),
    "ReduceMean": _reducing(torch.mean),
    "ReduceSum": _reducing(torch.sum),
    "Softmax": _along_axis(torch.softmax),
    "Stack": _along_axis(torch.stack),
}
DEFINITIONS = {f"Primitive.{name}": func for name, func in _PRIMITIVES.items()}
