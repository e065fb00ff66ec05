"""What MindSpore's classic ops and Tensor methods compute, said in PyTorch. `mint` has PyTorch's own meanings.

This module runs where references are computed, and so imports PyTorch and not MindSpore.
"""

from collections import ChainMap
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from msprobe_core.check.calls.cases import Unjudgeable
from msprobe_core.check.reference.operators import Function
from msprobe_core.plugins import Plugins

_KEYWORDS = {"axis": "dim", "keepdims": "keepdim", "keep_dims": "keepdim", "x": "input", "input_x": "input"}
# Ops whose positional arguments and defaults are PyTorch's, both as functions and as methods.
_ALIKE = """abs acos acosh add addmm asin asinh atan atan2 atanh baddbmm bitwise_and bitwise_or bitwise_xor bmm
    broadcast_to ceil chunk clamp clip cos cosh div divide eq erf erfc exp expm1 floor floor_divide fmod ge greater
    greater_equal gt isfinite isinf isnan le lerp less less_equal log log10 log1p log2 logical_and logical_not
    logical_or logical_xor logsumexp lt masked_select matmul maximum minimum mm mul multiply narrow ne neg negative
    outer permute pow reciprocal remainder reshape round rsqrt sigmoid sign sin sinh split sqrt square sub subtract
    swapaxes tan tanh tile tril triu true_divide trunc unbind unsqueeze""".split()
_FUNCTIONS = "cat concat einsum ones_like stack where zeros_like".split()
_LAYERS = "elu gelu hardswish linear logsigmoid mish relu relu6 selu silu softsign".split()
_METHODS = """add_ clone contiguous copy_ div_ expand_as fill_ flatten masked_fill mul_ reshape_as sub_ t view view_as
    zero_ __abs__ __add__ __and__ __eq__ __floordiv__ __ge__ __getitem__ __gt__ __iadd__ __imul__ __invert__ __isub__
    __itruediv__ __le__ __lt__ __matmul__ __mod__ __mul__ __ne__ __neg__ __or__ __pow__ __radd__ __rmul__ __rpow__
    __rsub__ __rtruediv__ __setitem__ __sub__ __truediv__ __xor__""".split()


def _renaming(func: Function) -> Function:
    return lambda *args, **kwargs: func(*args, **{_KEYWORDS.get(key, key): value for key, value in kwargs.items()})


def reduction(func: Function) -> Function:
    """No axis, or an empty tuple of them, means all."""

    def reduce(input: Tensor, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
        return func(input.to(dtype or input.dtype), tuple(range(input.dim())) if dim in (None, ()) else dim, keepdim)

    return _renaming(reduce)


def _method_sum(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """The method has two signatures: NumPy's has `dtype` before `keepdims`."""
    if len(args) > 1 and not isinstance(args[1], bool):
        args, kwargs = (args[0], *args[2:3]), {**kwargs, "dtype": args[1]}
    return reduction(torch.sum)(input, *args, **kwargs)


def _transpose(input: Tensor, *axes: Any) -> Tensor:
    """Two numbers are the axes to swap, unless they are a whole order."""
    if len(axes) == 2 and input.dim() > 2:
        return input.transpose(*axes)
    if len(axes) == 2 and axes[0] % 2 == 0:
        raise Unjudgeable("its arguments may be an order of axes or a pair to swap")
    order = axes[0] if len(axes) == 1 and isinstance(axes[0], tuple) else axes
    return input.permute(order or tuple(reversed(range(input.dim()))))


def gather(input_params: Tensor, input_indices: Tensor, axis: int, batch_dims: int = 0) -> Tensor:
    if batch_dims:
        raise Unjudgeable("its reference lacks `batch_dims`")
    return input_params[(slice(None),) * (int(axis) % input_params.dim()) + (input_indices.long(),)]


def bias_add(input: Tensor, bias: Tensor) -> Tensor:
    return input + bias.reshape(-1, *[1] * (input.dim() - 2))


def _cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Any = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    target = target if target.is_floating_point() else target.long()
    return functional.cross_entropy(input, target, weight, None, ignore_index, None, reduction, label_smoothing)


def _loss(func: Function) -> Function:
    return lambda input, target, reduction="mean": func(input, target, reduction=reduction)


def _layer_norm(
    input: Tensor, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Tensor:
    shape = (normalized_shape,) if isinstance(normalized_shape, int) else normalized_shape
    return functional.layer_norm(input, shape, weight, bias, eps)


def _rms_norm(input: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> tuple[Tensor]:
    return (functional.rms_norm(input, gamma.shape, gamma, epsilon),)


def _flash_attention_score(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    head_num: int,
    real_shift: Any = None,
    drop_mask: Any = None,
    padding_mask: Any = None,
    attn_mask: Any = None,
    prefix: Any = None,
    actual_seq_qlen: Any = None,
    actual_seq_kvlen: Any = None,
    keep_prob: float = 1.0,
    scalar_value: float = 1.0,
    pre_tokens: int = 2**31 - 1,
    next_tokens: int = 2**31 - 1,
    inner_precise: int = 0,
    input_layout: str = "BSH",
    sparse_mode: int = 0,
) -> Tensor:
    """The kernel of torch_npu's fused attention, whose definition the PyTorch backend offers."""
    offers = (item.references() for item in Plugins().api_registries("pytorch") if item.references)
    attention = ChainMap(*map(dict, offers))["NPU.npu_fusion_attention"]
    options = (
        keep_prob,
        pre_tokens,
        next_tokens,
        inner_precise,
        prefix,
        actual_seq_qlen,
        actual_seq_kvlen,
        sparse_mode,
    )
    return attention(
        query, key, value, head_num, input_layout, real_shift, padding_mask, attn_mask, scalar_value, *options
    )[0]


_BOTH: dict[str, Function] = {
    **{name: _renaming(getattr(torch.Tensor, name)) for name in _ALIKE},
    **{name: reduction(getattr(torch, name)) for name in ("mean", "sum", "amax", "amin", "all", "any")},
    "softmax": _renaming(lambda input, dim=-1, dtype=None: input.softmax(dim, dtype)),
    "log_softmax": _renaming(lambda input, dim=-1: input.log_softmax(dim)),
    "squeeze": _renaming(lambda input, dim=None: input.squeeze() if dim in (None, ()) else input.squeeze(dim)),
    "expand_dims": _renaming(torch.unsqueeze),
    "transpose": _transpose,
}

DEFINITIONS: dict[str, Function] = {
    **{f"{prefix}.{name}": func for prefix in ("Functional", "Tensor") for name, func in _BOTH.items()},
    **{
        f"Functional.{name}": _renaming(getattr(torch, name))
        for name in (*_FUNCTIONS, "add", "sub", "mul", "div", "pow")
    },
    **{f"Functional.{name}": _renaming(getattr(functional, name)) for name in _LAYERS},
    **{f"Tensor.{name}": _renaming(getattr(torch.Tensor, name)) for name in _METHODS},
    "Functional.bias_add": bias_add,
    "Functional.cross_entropy": _cross_entropy,
    "Functional.dense": functional.linear,
    "Functional.dropout": lambda input, p=0.5, training=True, seed=None: functional.dropout(input, p, training),
    "Functional.flash_attention_score": _flash_attention_score,
    "Functional.flatten": lambda input, *, start_dim=1, end_dim=-1: input.flatten(start_dim, end_dim),
    "Functional.gather": gather,
    "Functional.l1_loss": _loss(functional.l1_loss),
    "Functional.layer_norm": _layer_norm,
    "Functional.leaky_relu": lambda input, alpha=0.2: functional.leaky_relu(input, alpha),
    "Functional.masked_fill": torch.masked_fill,
    "Functional.mse_loss": _loss(functional.mse_loss),
    "Functional.rms_norm": _rms_norm,
    "Functional.select": torch.where,
    "MintFunctional.cross_entropy": _cross_entropy,
    "Tensor.T": _transpose,
    "Tensor.mT": lambda input: input.mT,
    "Tensor.sum": _method_sum,
}
