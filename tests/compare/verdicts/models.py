"""The small models that several subjects share."""

import math
from collections import OrderedDict

from torch import nn

from tests.compare.verdicts.runs import forward


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


def chain(**layers):
    return nn.Sequential(OrderedDict(layers))


def mlp(**more):
    """Layers that are given replace those of the same name, or else come last."""
    layers = {"fc1": nn.Linear(16, 32), "act": nn.GELU(), "fc2": nn.Linear(32, 32), "norm": nn.LayerNorm(32)}
    return chain(**{**layers, "head": nn.Linear(32, 8), **more})


def ending(golden, target):
    """Record an MLP whose last module, `post`, applies one of two functions."""
    return forward(lambda is_target: mlp(post=Apply(target if is_target else golden)))


def in_bfloat16(model, wanted=True):
    return model.bfloat16() if wanted else model


def deep_model(activation, depth=14, gain=2):
    """As it stands it drifts by some 3% in bfloat16, as real models do."""
    layers = {}
    for number in range(depth):
        layers[f"fc{number}"], layers[f"tanh{number}"] = nn.Linear(32, 32), nn.Tanh()
        nn.init.normal_(layers[f"fc{number}"].weight, std=gain / math.sqrt(32))
    return chain(**layers, last=nn.Linear(32, 32), act=Apply(activation), head=nn.Linear(32, 8))
