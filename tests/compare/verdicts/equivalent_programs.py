"""Pairs of layers that compute the same in two ways. Each is built as `layer(is_target)`, from one seed.

Each holds a linear layer `out` and ends in an activation `act`, in which faults can be planted.
"""

import torch
from torch import nn
from torch.nn import functional as F

from tests.compare.verdicts.runs import data

WIDTH, LENGTH = 16, 12


class Layer(nn.Module):
    def __init__(self, is_target):
        super().__init__()
        self.is_target, self.out, self.act = is_target, nn.Linear(WIDTH, WIDTH), nn.GELU()

    def forward(self, x):
        return x + self.act(self.out(self.mix(x)))


class FoldedBatchNorm(Layer):
    def __init__(self, is_target):
        super().__init__(is_target)
        self.conv, self.norm = nn.Conv1d(WIDTH, WIDTH, 3, padding=1), nn.BatchNorm1d(WIDTH).eval()
        self.norm.requires_grad_(False)
        for tensor in (self.norm.weight, self.norm.bias, self.norm.running_mean, self.norm.running_var):
            tensor.data += 0.3 * torch.rand(WIDTH)
        if is_target:
            self.conv, self.norm = nn.utils.fuse_conv_bn_eval(self.conv.eval(), self.norm), nn.Identity()

    def mix(self, x):
        return self.norm(self.conv(x.mT)).relu().mT


class WithLora(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.down, self.up = base, nn.Linear(WIDTH, 2, bias=False), nn.Linear(2, WIDTH, bias=False)

    def forward(self, x):
        return self.base(x) + 0.1 * self.up(self.down(x))


class MergedLora(Layer):
    def __init__(self, is_target):
        super().__init__(is_target)
        self.fc = WithLora(nn.Linear(WIDTH, WIDTH))
        if is_target:
            self.fc.base.weight.data += 0.1 * self.fc.up.weight.data @ self.fc.down.weight.data
            self.fc = self.fc.base

    def mix(self, x):
        return self.fc(x).tanh()


class MovedScale(Layer):
    """As before quantising, a factor for each channel is moved from a norm into the next weight."""

    def __init__(self, is_target):
        super().__init__(is_target)
        self.norm, self.fc, factors = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH), 1 + 0.5 * torch.rand(WIDTH)
        if is_target:
            self.norm.weight.data /= factors
            self.fc.weight.data *= factors
        self.norm.requires_grad_(False)

    def mix(self, x):
        return self.fc(self.norm(x)).tanh()


class SamePadding(Layer):
    def __init__(self, is_target):
        super().__init__(is_target)
        self.conv = nn.Conv1d(WIDTH, WIDTH, 7, padding="same" if is_target else 3)

    def mix(self, x):
        return self.conv(x.mT).mT


class LinearWithRelu(nn.Linear):
    def forward(self, x):
        return super().forward(x).relu()


class ActivationInside(Layer):
    def __init__(self, is_target):
        super().__init__(is_target)
        self.fc = (LinearWithRelu if is_target else nn.Linear)(WIDTH, WIDTH)

    def mix(self, x):
        return self.fc(x) if self.is_target else self.fc(x).relu()


class SiluAndMul(nn.Module):
    def forward(self, x):
        return F.silu(x[..., :WIDTH]) * x[..., WIDTH:]


class FusedGate(Layer):
    def __init__(self, is_target):
        super().__init__(is_target)
        self.fc, self.gate = nn.Linear(WIDTH, 2 * WIDTH), SiluAndMul() if is_target else nn.SiLU()

    def mix(self, x):
        both = self.fc(x)
        return self.gate(both) if self.is_target else self.gate(both[..., :WIDTH]) * both[..., WIDTH:]


class OtherMask(Layer):
    def __init__(self, is_target):
        super().__init__(is_target)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)

    def mix(self, x):
        queries, keys, values = self.qkv(x).chunk(3, -1)
        if self.is_target:
            scores = (queries @ keys.mT).masked_fill(torch.ones(LENGTH, LENGTH).triu(1).bool(), -torch.inf)
        else:
            scores = torch.where(torch.ones(LENGTH, LENGTH).tril().bool(), queries @ keys.mT, -1e9)
        return scores.softmax(-1) @ values


class ScaledQueries(Layer):
    def __init__(self, is_target):
        super().__init__(is_target)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)

    def mix(self, x):
        queries, keys, values = self.qkv(x)[:, None].chunk(3, -1)
        before, inside = (0.3, 1.0) if self.is_target else (1.0, 0.3)
        return F.scaled_dot_product_attention(queries * before, keys, values, scale=inside)[:, 0]


class ExpertsInAnotherOrder(Layer):
    """The tokens of one expert tie when they are sorted by expert, so either order is right."""

    def __init__(self, is_target):
        super().__init__(is_target)
        self.experts = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(2))

    def mix(self, x):
        rows = x.flatten(0, 1)
        chosen = torch.arange(len(rows)) % 2
        order = len(rows) - 1 - chosen.flip(0).argsort(stable=True) if self.is_target else chosen.argsort(stable=True)
        results = [expert(part) for expert, part in zip(self.experts, rows[order].chunk(2))]
        return torch.cat(results)[order.argsort()].view_as(x)


class AddAndNorm(nn.LayerNorm):
    def forward(self, x, residual):
        residual = x + residual
        return super().forward(residual), residual


class LateResidual(Layer):
    """The target leaves the sum to the next layer's norm, as serving engines do."""

    def __init__(self, is_target):
        super().__init__(is_target)
        self.norm = (AddAndNorm if is_target else nn.LayerNorm)(WIDTH)

    def forward(self, x, residual=None):
        if not self.is_target:
            return x + self.act(self.out(self.norm(x)))
        x, residual = self.norm(x, torch.zeros_like(x) if residual is None else residual)
        return self.act(self.out(x)), residual


class Stack(nn.Module):
    def __init__(self, layer, is_target):
        super().__init__()
        self.first = nn.Linear(WIDTH, WIDTH)
        self.layers = nn.ModuleList(layer(is_target) for _ in range(3))
        self.head = nn.Linear(WIDTH, 8)

    def forward(self, x):
        values = (self.first(x),)
        for layer in self.layers:
            values = layer(*values)
            values = values if isinstance(values, tuple) else (values,)
        return self.head(values[0] if len(values) == 1 else values[0] + values[1])


LAYERS = Layer.__subclasses__()
BATCH = data(2, LENGTH, WIDTH)


def _scale_output(module):
    module.register_forward_hook(lambda _, given, made: (1.3 * made[0], made[1]) if type(made) is tuple else 1.3 * made)


def _scale_gradient(module):
    def hook(_, given, made):
        made.register_hook(lambda gradient: 1.5 * gradient)

    module.register_forward_hook(hook)


def _first_inside(layer):
    return next((name for name in ("norm", "fc", "conv", "qkv") if hasattr(layer, name)), "experts.0")


def plant(model, fault):
    """Returns the modules that may be blamed."""
    layer = model.layers[1]
    if fault == "before":
        _scale_output(model.first)
        return ["first", ""]
    if fault == "weight":
        layer.out.weight.data *= 1.3
        return ["layers.1.out"]
    if fault == "activation":
        layer.act = nn.ReLU()
        return ["layers.1.act"]
    if fault == "gradient":
        _scale_gradient(layer.out)
        return ["layers.1.out", "layers.1.act", "layers.1"]
    _scale_output(layer.get_submodule(name := _first_inside(layer)))
    return [f"layers.1.{name}", "layers.1", "layers.1.conv"]


FAULTS = ("before", "inside", "weight", "activation", "gradient")
