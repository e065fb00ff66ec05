"""Differences that change no result. They are not blamed, also where a real fault follows them."""

import copy

import pytest
import torch
from torch import nn

from tests.compare.verdicts.models import Apply, chain, mlp
from tests.compare.verdicts.runs import (
    CLEAR,
    DIVERGED,
    LEVELS,
    X,
    apart,
    backward,
    data,
    expect,
    forward,
    joined,
    tokens,
)


def test_an_attribute_that_nothing_reads():
    def build(is_target):
        model = mlp().bfloat16()
        model.act.scale = 2.0 if is_target else 1.0
        return model

    assert torch.equal(*forward(build))
    expect(CLEAR)


def test_an_equal_copy_of_a_tied_weight_in_a_forward_pass():
    def build(is_target):
        model = chain(embed=nn.Embedding(50, 16), fc=nn.Linear(16, 16), head=nn.Linear(16, 50, bias=False))
        model.head.weight = copy.deepcopy(model.embed.weight) if is_target else model.embed.weight
        return model

    assert torch.equal(*forward(build, tokens(2, 12, below=50)))
    expect(CLEAR)


def regrouped(activation):
    def build(is_target):
        layers = [nn.Linear(16, 16), nn.GELU(), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 16)]
        layers += [activation if is_target else nn.GELU(), nn.Linear(16, 8)]
        groups = [nn.Sequential(*layers[:2]), nn.Sequential(*layers[2:4])] if is_target else layers[:4]
        return nn.Sequential(*groups, *layers[4:])

    return forward(build)


def test_regrouped_layers():
    assert torch.equal(*regrouped(nn.GELU()))
    expect(CLEAR)


def test_regrouped_layers_before_a_fault():
    assert apart(*regrouped(nn.ReLU())) > 0.03
    expect(DIVERGED, at=["3"])


class BatchNormAct(nn.BatchNorm2d):
    def __init__(self, channels):
        super().__init__(channels)
        self.act = nn.ReLU(inplace=True)

    def forward(self, x):
        return self.act(super().forward(x))


def batch_norm_with_activation(is_target):
    norm = {"bn": BatchNormAct(8)} if is_target else {"bn": nn.BatchNorm2d(8), "relu": nn.ReLU()}
    return chain(conv=nn.Conv2d(3, 8, 3), **norm, conv2=nn.Conv2d(8, 8, 3), last=nn.GELU(), head=nn.Conv2d(8, 2, 1))


class Pooled(nn.Module):
    """Averages over the positions that are no padding. The others may hold anything."""

    def __init__(self, clears_padding):
        super().__init__()
        self.embed, self.fc = nn.Embedding(50, 16), nn.Linear(16, 16)
        self.last, self.head = nn.GELU(), nn.Linear(16, 8)
        self.clears_padding = clears_padding

    def forward(self, ids):
        is_token = (ids > 0)[..., None]
        hidden = self.embed(ids)
        hidden = self.fc(hidden * is_token if self.clears_padding else hidden)
        return self.head(self.last((hidden * is_token).sum(1) / is_token.sum(1)))


def logging(is_target):
    def logged(x):
        model.log.append((x.detach().abs().max().item(), x.detach().std().item()))
        return x.tanh()

    model = mlp(act=Apply(logged if is_target else lambda x: x.tanh()), last=nn.GELU())
    model.log = []
    return model


HARMLESS = {
    "batch_norm_with_activation": (batch_norm_with_activation, data(4, 3, 8, 8)),
    "padded_positions": (Pooled, (tokens(3, 12, below=49) + 1) * (torch.arange(12) < torch.tensor([[12], [7], [4]]))),
    "logging": (logging, X),
}


@LEVELS
@pytest.mark.parametrize("name", HARMLESS)
def test_a_harmless_difference_in_training(name, level):
    assert torch.equal(*(joined(gradients.values()) for gradients in backward(*HARMLESS[name], level)))
    expect(CLEAR)


@LEVELS
@pytest.mark.parametrize("name", HARMLESS)
def test_a_harmless_difference_in_training_before_a_fault(name, level):
    build, x = HARMLESS[name]

    def faulty(is_target):
        model = build(is_target)
        model.last = nn.ReLU() if is_target else model.last
        return model

    assert apart(*(joined(gradients.values()) for gradients in backward(faulty, x, level))) > 0.03
    expect(DIVERGED, at=["last"])
