"""Targets with coarser layers, and what exchanging a layer really does to the outputs."""

import copy

import torch
from torch import nn


class PackedInt4(nn.Module):
    """It has no parameter, and passes no gradient."""

    def __init__(self, linear, levels=7):
        super().__init__()
        weight = linear.weight.detach()
        self.shape = weight.shape
        self.register_buffer("step", weight.abs().amax(1, keepdim=True) / levels)
        self.register_buffer("offset", None if linear.bias is None else linear.bias.detach().clone())
        codes = ((weight / self.step).round() + 8).to(torch.uint8).flatten()
        self.register_buffer("packed", codes[0::2] | codes[1::2] << 4)

    @torch.no_grad()
    def forward(self, x):
        codes = torch.stack([self.packed & 15, self.packed >> 4], -1).reshape(self.shape)
        return nn.functional.linear(x, (codes.float() - 8) * self.step, self.offset)


class InFloat32(nn.Module):
    def __init__(self, module, dtype):
        super().__init__()
        self.module, self.dtype = module, dtype

    def forward(self, x):
        return self.module(x.float() if x.is_floating_point() else x).to(self.dtype)


class Residual(nn.Module):
    def __init__(self, width, hidden, share):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, hidden), nn.Linear(hidden, width)
        self.share = share

    def forward(self, x):
        return x + self.share * self.down(self.up(self.norm(x)).tanh())


def network(seed=0, depth=4):
    """Its layers have unlike sizes, and count for unlike shares of the output."""
    torch.manual_seed(seed)
    blocks = (Residual(32, 16 * (1 + place % 3), 2.0 ** (1 - place % 4)) for place in range(depth))
    return nn.Sequential(*blocks, nn.Linear(32, 16)).eval()


def linear_paths(model):
    return [path for path, module in model.named_modules() if isinstance(module, nn.Linear)]


def exchanged(model, paths, make):
    """A copy with `make(path)` at each of the paths."""
    model = copy.deepcopy(model)
    for path in paths:
        model.set_submodule(path, make(path))
    return model


def packed(golden):
    return exchanged(golden, linear_paths(golden), lambda path: PackedInt4(golden.get_submodule(path)))


@torch.no_grad()
def output_error(model, golden, x):
    expected = golden(x)
    dtype = next((weight.dtype for weight in model.parameters() if x.is_floating_point()), x.dtype)
    return float((model(x.to(dtype)).float() - expected).norm() / expected.norm())


def measured_effects(target, golden, x, paths):
    return {path: output_error(exchanged(golden, [path], target.get_submodule), golden, x) for path in paths}
