"""The definitions of torch_npu's fused ops. Their arguments have the names and defaults of its schemas."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from msprobe_core.check.reference.operators import Function
from msprobe_torch.check.attention import fusion_attention, fusion_attention_grad
from msprobe_torch.check.pullback import pull_back

DEFINITIONS: dict[str, Function] = {
    "NPU.npu_fusion_attention": fusion_attention,
    "NPU.npu_fusion_attention_grad": fusion_attention_grad,
}


def _defines(func: Function) -> Function:
    DEFINITIONS[f"NPU.{func.__name__}"] = func
    return func


@_defines
def npu_fast_gelu(self: Tensor) -> Tensor:
    return self * torch.sigmoid(1.702 * self)


DEFINITIONS["NPU.fast_gelu"] = npu_fast_gelu


@_defines
def npu_fast_gelu_backward(grad: Tensor, self: Tensor) -> Tensor:
    return pull_back(npu_fast_gelu, grad, self)[0]


@_defines
def npu_mish(self: Tensor) -> Tensor:
    return functional.mish(self)


@_defines
def npu_mish_backward(grad: Tensor, input: Tensor) -> Tensor:
    return pull_back(npu_mish, grad, input)[0]


@_defines
def npu_swiglu(self: Tensor, dim: int = -1) -> Tensor:
    gate, up = self.chunk(2, dim)
    return functional.silu(gate) * up


@_defines
def npu_swiglu_backward(grad_output: Tensor, self: Tensor, dim: int = -1) -> Tensor:
    return pull_back(lambda x: npu_swiglu(x, dim), grad_output, self)[0]


@_defines
def npu_rms_norm(self: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> tuple[Tensor, Tensor]:
    wide = self.to(torch.promote_types(self.dtype, torch.float32))
    rstd = torch.rsqrt(wide.square().mean(tuple(range(-gamma.dim(), 0)), keepdim=True) + epsilon)
    return (wide * rstd).to(self.dtype) * gamma, rstd


@_defines
def npu_rms_norm_backward(dy: Tensor, self: Tensor, gamma: Tensor, rstd: Tensor) -> tuple[Tensor, Tensor]:
    normal, scaled = self * rstd, dy * gamma
    along = (scaled * normal).mean(tuple(range(-gamma.dim(), 0)), keepdim=True)
    return ((scaled - normal * along) * rstd).to(self.dtype), (dy * normal).sum_to_size(gamma.shape)


@_defines
def npu_add_rms_norm(x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> tuple[Tensor, ...]:
    return *npu_rms_norm(x1 + x2, gamma, epsilon), x1 + x2


@_defines
def npu_layer_norm_eval(
    input: Tensor, normalized_shape: Sequence[int], weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Tensor:
    return functional.layer_norm(input, normalized_shape, weight, bias, eps)


@_defines
def npu_group_norm_silu(input: Tensor, weight: Any, bias: Any, group: int, eps: float = 1e-5) -> tuple[Tensor, ...]:
    variance, mean = torch.var_mean(input.reshape(len(input), group, -1), -1, correction=0)
    return functional.silu(functional.group_norm(input, group, weight, bias, eps)), mean, torch.rsqrt(variance + eps)


@_defines
def npu_linear(input: Tensor, weight: Tensor, bias: Any = None) -> Tensor:
    return functional.linear(input, weight, bias)


@_defines
def npu_linear_backward(grad: Tensor, input: Tensor, weight: Tensor) -> tuple[Tensor, ...]:
    return pull_back(npu_linear, grad, input, weight)


@_defines
def matmul_backward(grad: Tensor, self: Tensor, other: Tensor, mask: Sequence[bool]) -> tuple[Tensor | None, ...]:
    return tuple(part if wanted else None for part, wanted in zip(pull_back(torch.matmul, grad, self, other), mask))


DEFINITIONS["Aten.matmul_backward"] = matmul_backward


@_defines
def npu_rotary_mul(self: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str = "half", rotate: Any = None) -> Tensor:
    if rotate is not None:
        turned = self @ rotate
    elif rotary_mode == "interleave":
        turned = torch.stack([-self[..., 1::2], self[..., ::2]], -1).flatten(-2)
    else:
        first, second = self.chunk(2, -1)
        turned = torch.cat([-second, first], -1)
    return r1 * self + r2 * turned


@_defines
def npu_rotary_mul_backward(
    grad: Tensor, self: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str = "half"
) -> tuple[Tensor, ...]:
    return pull_back(lambda *inputs: npu_rotary_mul(*inputs, rotary_mode), grad, self, r1, r2)


def _softmax_mask(x: Tensor, mask: Tensor, fixed_triu_mask: bool) -> Tensor:
    return torch.ones(x.shape[-2:], dtype=torch.bool).triu(1) if fixed_triu_mask else mask.bool()


@_defines
def npu_scaled_masked_softmax(x: Tensor, mask: Tensor, scale: float = 1, fixed_triu_mask: bool = False) -> Tensor:
    return (x * scale).masked_fill(_softmax_mask(x, mask, fixed_triu_mask), -10000).softmax(-1)


@_defines
def npu_scaled_masked_softmax_backward(
    y_grad: Tensor, y: Tensor, mask: Tensor, scale: float, fixed_triu_mask: bool
) -> Tensor:
    gradient = (y_grad - (y_grad * y).sum(-1, keepdim=True)) * y * scale
    return gradient.masked_fill(_softmax_mask(y, mask, fixed_triu_mask), 0)


@_defines
def npu_confusion_transpose(self: Tensor, perm: Sequence[int], shape: Sequence[int], transpose_first: bool) -> Tensor:
    return self.permute(perm).reshape(shape) if transpose_first else self.reshape(shape).permute(perm)


@_defines
def npu_confusion_transpose_backward(
    grad: Tensor, perm: Sequence[int], shape: Sequence[int], transpose_first: bool
) -> Tensor:
    """`shape` is that of the forward call's input, and `transpose_first` is the order of the steps here."""
    back = sorted(range(len(perm)), key=perm.__getitem__)
    return npu_confusion_transpose(
        grad, back, shape if transpose_first else [shape[axis] for axis in perm], transpose_first
    )


@_defines
def npu_sort_v2(self: Tensor, dim: int = -1, descending: bool = False, out: Any = None) -> Tensor:
    return self.sort(dim, descending).values


@_defines
def npu_moe_gating_top_k_softmax(x: Tensor, finished: Any = None, k: int = 1) -> tuple[Tensor, ...]:
    experts = x.sort(dim=-1, descending=True, stable=True).indices[..., :k]
    weights = x.softmax(-1).gather(-1, experts)
    if finished is not None:
        experts = experts.masked_fill(finished[..., None], x.shape[-1])
    return weights, experts.int(), torch.arange(experts.numel(), dtype=torch.int32).view(k, -1).T.reshape(experts.shape)


def _adam_state(state: dict[str, Any]) -> Sequence[Tensor]:
    return state["out"] if "out" in state else (state["var"], state["m"], state["v"])


@_defines
def npu_apply_adam(
    beta1_power: float,
    beta2_power: float,
    lr: float,
    beta1: float,
    beta2: float,
    epsilon: float,
    grad: Tensor,
    use_locking: Any,
    use_nesterov: Any,
    **state: Any,
) -> tuple[Tensor, ...]:
    var, m, v = _adam_state(state)
    m, v = beta1 * m + (1 - beta1) * grad, beta2 * v + (1 - beta2) * grad.square()
    direction = beta1 * m + (1 - beta1) * grad if use_nesterov else m
    return var - lr * (1 - beta2_power) ** 0.5 / (1 - beta1_power) * direction / (v.sqrt() + epsilon), m, v


@_defines
def npu_apply_adam_w(
    beta1_power: float,
    beta2_power: float,
    lr: float,
    weight_decay: float,
    beta1: float,
    beta2: float,
    epsilon: float,
    grad: Tensor,
    max_grad_norm: Any,
    amsgrad: Any,
    maximize: Any,
    **state: Any,
) -> tuple[Tensor, ...]:
    """The powers are those of the step before, and `max_grad_norm` is the largest `v` so far."""
    var, m, v = _adam_state(state)
    grad = -grad if maximize else grad
    m, v = beta1 * m + (1 - beta1) * grad, beta2 * v + (1 - beta2) * grad.square()
    spread = ((torch.maximum(max_grad_norm, v) if amsgrad else v) / (1 - beta2_power * beta2)).sqrt() + epsilon
    return var * (1 - lr * weight_decay) - lr * m / (1 - beta1_power * beta1) / spread, m, v
