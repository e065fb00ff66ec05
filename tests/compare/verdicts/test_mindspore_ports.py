"""Places that are easy to mistake in a MindSpore model."""

from collections import OrderedDict
from functools import partial

import mindspore as ms
import pytest
import torch
from torch import nn

from msprobe import mindspore as msprobe_mindspore
from tests.compare.verdicts.models import chain
from tests.compare.verdicts.runs import (
    CLEAR,
    DIVERGED,
    LEVELS,
    X,
    apart,
    both,
    data,
    expect,
    joined,
    record,
)

record_cell = partial(record, debugger_class=msprobe_mindspore.PrecisionDebugger)


def ported_batch_norm(level, trained=(), unloaded=()):
    """Fresh, both gamma and the variance are all ones. Only the `trained` tensors have left their initial values."""
    golden = chain(conv=nn.Conv2d(3, 8, 3, bias=False), bn=nn.BatchNorm2d(8)).eval()
    for name in trained:
        getattr(golden.bn, name).data += data(8).abs()
    conv, bn = ms.nn.Conv2d(3, 8, 3, pad_mode="valid"), ms.nn.BatchNorm2d(8)
    conv.weight.set_data(ms.Tensor(golden.conv.weight.detach().numpy()))
    for name, parameter in {"weight": bn.gamma, "running_var": bn.moving_variance}.items():
        if name not in unloaded:
            parameter.set_data(ms.Tensor(getattr(golden.bn, name).detach().numpy()))
    target, images = ms.nn.SequentialCell(OrderedDict(conv=conv, bn=bn)), data(2, 3, 6, 6)
    expected = record("golden", golden, partial(golden, images), level=level)
    got = record_cell("target", target, partial(target, ms.Tensor(images.numpy())), level=level)
    return apart(expected, torch.tensor(got.asnumpy()))


@LEVELS
def test_a_fresh_batch_norm_is_clear(level):
    assert ported_batch_norm(level) < 1e-6
    expect(CLEAR)


@LEVELS
@pytest.mark.parametrize(
    ("name", "says", "never_says"),
    [("weight", "gamma", "running_var|moving_variance"), ("running_var", "moving_variance", "gamma")],
)
def test_gamma_is_not_taken_for_the_variance(level, name, says, never_says):
    assert ported_batch_norm(level, trained=[name], unloaded=[name]) > 0.1
    expect(DIVERGED, at=["bn"], says=says, never_says=never_says)


class Swish(ms.nn.Cell):
    def construct(self, x):
        return x * ms.ops.sigmoid(x)


class RightSwish(Swish):
    def bprop(self, x, output, gradient):
        return (gradient * (output + ms.ops.sigmoid(x) * (1 - output)),)


class WrongSwish(Swish):
    def bprop(self, x, output, gradient):
        return (gradient * ms.ops.sigmoid(x),)


class Block(ms.nn.Cell):
    def __init__(self, activation):
        super().__init__()
        self.up, self.act, self.down = ms.nn.Dense(16, 32), activation, ms.nn.Dense(32, 16)

    def construct(self, x):
        return x + self.down(self.act(self.up(x)))


def with_own_gradient(activation, level):
    def run(folder, is_target):
        model = ms.nn.SequentialCell(ms.nn.Dense(16, 16), Block(activation if is_target else Swish()))
        weights = model.trainable_params()
        for weight in weights:
            weight.set_data(ms.Tensor(0.3 * torch.randn(weight.shape).numpy()))
        gradients_of = ms.grad(lambda x: (model(x) ** 2).mean(), None, weights)
        gradients = record_cell(folder, model, partial(gradients_of, ms.Tensor(X.numpy())), level=level)
        return joined(torch.tensor(gradient.asnumpy()) for gradient in gradients)

    return both(run)


@LEVELS
def test_a_cell_with_a_right_bprop_is_clear(level):
    assert apart(*with_own_gradient(RightSwish(), level)) < 1e-6
    expect(CLEAR)


@LEVELS
def test_a_wrong_bprop_is_blamed_on_its_cell_and_not_on_the_block_around_it(level):
    assert apart(*with_own_gradient(WrongSwish(), level)) > 0.05
    assert expect(DIVERGED, at=["1.act"]).causes[0].phase == "backward"
