"""A small weight-only quantiser. It stands in for torchao, bitsandbytes or msModelSlim."""

import copy

import torch
from torch import nn

GROUP = 32


class Int4Linear(nn.Module):
    def __init__(self, linear):
        super().__init__()
        groups = linear.weight.detach().reshape(-1, GROUP)
        self.shape, self.bias = linear.weight.shape, linear.bias
        self.register_buffer("scales", groups.abs().amax(1, keepdim=True) / 7)
        codes = ((groups / self.scales).round() + 8).to(torch.uint8)
        self.register_buffer("packed", codes[:, 0::2] | codes[:, 1::2] << 4)

    def forward(self, x):
        codes = torch.stack([self.packed & 15, self.packed >> 4], -1).flatten(1)
        return nn.functional.linear(x, ((codes.float() - 8) * self.scales).reshape(self.shape), self.bias)


def quantise(model, skip=()):
    """A copy whose linear layers are in int4, but for those in `skip`."""
    model = copy.deepcopy(model)
    for path, module in list(model.named_modules()):
        if isinstance(module, nn.Linear) and path not in skip:
            model.set_submodule(path, Int4Linear(module))
    return model
