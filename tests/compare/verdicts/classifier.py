"""The program of the stored sample `torch_cross_entropy`. It imports no msprobe, so that either tool can record it."""

from collections import OrderedDict

import torch
from torch import nn
from torch.nn import functional as F


def waves(*shape):
    """Values that depend on no random generator."""
    return torch.arange(torch.Size(shape).numel(), dtype=torch.float64).square().sin().reshape(shape).float()


def classifier():
    model = nn.Sequential(OrderedDict(fc=nn.Linear(8, 16), act=nn.Tanh(), head=nn.Linear(16, 5)))
    for weight in model.parameters():
        weight.data = waves(*weight.shape) / 2
    return model


FEATURES, LABELS = waves(6, 8), torch.arange(6) % 5


def train(model, **options):
    F.cross_entropy(model(FEATURES), LABELS, **options).backward()
