"""Tiny models that are built from a function and some parts."""

from collections import OrderedDict

import torch
from torch import nn

from msprobe import compare_models

WIDTH = 16


def data(*shape, seed=1):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


X = data(8, WIDTH)


class Layer(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def linear():
    return nn.Linear(WIDTH, WIDTH)


def mlp(**middle):
    return nn.Sequential(OrderedDict(fc=linear(), **middle, act=nn.Tanh(), out=linear()))


def both(build):
    """`build(True)` is the target and `build(False)` the golden model, from one seed."""
    models = []
    for is_target in (True, False):
        torch.manual_seed(0)
        models.append(build(is_target))
    return models


def compared(build, inputs=X, **options):
    return compare_models(*both(build), inputs, **options)


def scaled_gradient(tensor, factor):
    return tensor.detach() + factor * (tensor - tensor.detach())
