"""What MindSpore's optimizers are about to do: their settings, and the gradient of each parameter."""

from collections.abc import Sequence
from typing import Any

import mindspore as ms
from mindspore import nn
from mindspore.experimental import optim

from msprobe_core.record.backend import Update, Weight, WeightGroup

OPTIMIZERS = (nn.Optimizer, optim.Optimizer)
_SETTINGS = (
    "learning_rate", "momentum", "dampening", "weight_decay", "nesterov", "use_nesterov", "eps", "epsilon",
    "use_amsgrad", "loss_scale",
)  # fmt: skip
_STATE_NAMES = {
    "moment1": "exp_avg", "moments1": "exp_avg", "exp_avg": "exp_avg",
    "moment2": "exp_avg_sq", "moments2": "exp_avg_sq", "exp_avg_sq": "exp_avg_sq",
    "moments": "momentum_buffer", "accum": "accum",
}  # fmt: skip
"""The attributes that hold a tensor for each parameter, with PyTorch's name where they mean the same."""


def settings(optimizer: Any) -> dict[str, Any]:
    if isinstance(optimizer, optim.Optimizer):
        return _numbers(optimizer.param_groups[0])
    found = _numbers({name: getattr(optimizer, name) for name in _SETTINGS if hasattr(optimizer, name)})
    if hasattr(optimizer, "beta1") and hasattr(optimizer, "beta2"):
        found["betas"] = (_number(optimizer.beta1), _number(optimizer.beta2))
    return found


def pending_update(optimizer: Any, gradients: Sequence[Any]) -> Update:
    """`gradients` are the argument of the optimizer's call, in the order of its `parameters`."""
    kept = _kept_state(optimizer)
    weights = [
        Weight(parameter, gradient, parameter, {name: tensors[place] for name, tensors in kept.items()} or None)
        for place, (parameter, gradient) in enumerate(zip(optimizer.parameters, gradients))
    ]
    if isinstance(optimizer, optim.Optimizer):
        by_id = {id(weight.value): weight for weight in weights}
        return Update(
            [WeightGroup(_numbers(group), [by_id[id(p)] for p in group["params"]]) for group in optimizer.param_groups]
        )
    # These optimizers keep no groups, only a learning rate and a weight decay for each parameter.
    shared = settings(optimizer)
    members: dict[tuple[int, Any], tuple[Any, list[Weight]]] = {}
    for place, weight in enumerate(weights):
        rate = optimizer.group_lr[place] if optimizer.is_group_lr else optimizer.learning_rate
        decay = optimizer.group_weight_decay[place] if optimizer.is_group else shared["weight_decay"]
        is_exempt = not optimizer.decay_flags[place] and not isinstance(optimizer, nn.SGD)  # gamma and beta
        members.setdefault((id(rate), 0.0 if is_exempt else decay), (rate, []))[1].append(weight)
    groups = [
        WeightGroup({**shared, "learning_rate": _number(rate), "weight_decay": decay}, held)
        for (_, decay), (rate, held) in members.items()
    ]
    return Update(groups, optimizer.loss_scale if optimizer.need_scale else None)


def _kept_state(optimizer: Any) -> dict[str, Sequence[Any]]:
    found = {
        name: getattr(optimizer, attribute, None)
        for attribute, name in _STATE_NAMES.items()
        if hasattr(optimizer, attribute)
    }
    count = len(optimizer.parameters)
    return {
        name: tensors for name, tensors in found.items() if isinstance(tensors, tuple | list) and len(tensors) == count
    }


def _numbers(values: dict[str, Any]) -> dict[str, Any]:
    return {name: _number(value) for name, value in values.items()}


def _number(value: Any) -> Any:
    """The number that was written, where MindSpore keeps it in a float32 tensor: 0.9, not 0.89999998."""
    if isinstance(value, ms.Tensor) and value.size == 1:
        return float(str(value.asnumpy().reshape(())))
    return value
