"""Faults of the backward pass, and the gradients that rounding alone moves far."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.compare.verdicts.models import Apply, chain, in_bfloat16, mlp
from tests.compare.verdicts.runs import (
    CLEAR,
    DIVERGED,
    LEVELS,
    NOT_CLEAR,
    X,
    apart,
    backward,
    both,
    data,
    expect,
    input_for,
    record,
)


def test_an_identity_beside_a_wrong_gradient_is_not_blamed():
    def halve_gradient(x):
        x.register_hook(lambda gradient: gradient / 2)
        return x

    def build(is_target):
        extra = {"drop": nn.Identity()} if is_target else {}
        activation = Apply(halve_gradient if is_target else lambda x: x)
        return chain(fc=nn.Linear(16, 16), act=activation, **extra, head=nn.Linear(16, 8))

    assert apart(*(gradients["fc.weight"] for gradients in backward(build))) > 0.4
    expect(DIVERGED, at=["act", "fc", ""])


class Adapted(nn.Module):
    """The adapter's gradient is ten thousand times smaller than the others."""

    def __init__(self):
        super().__init__()
        self.fc, self.adapter, self.head = nn.Linear(16, 16), nn.Linear(16, 16), nn.Linear(16, 8)

    def forward(self, x):
        return self.head((self.fc(x) + 1e-4 * self.adapter(x)).tanh())


@LEVELS
@pytest.mark.parametrize("low_precision", [False, True])
def test_a_small_gradient_that_is_partly_zeroed(level, low_precision):
    lost = (torch.arange(16) < 4)[:, None]

    def build(is_target):
        model = in_bfloat16(Adapted(), is_target and low_precision)
        if is_target:
            model.adapter.weight.register_hook(lambda gradient: gradient.masked_fill(lost, 0))
        return model

    golden, target = backward(build, level=level)
    assert apart(golden["adapter.weight"], target["adapter.weight"]) > 0.3
    assert golden["adapter.weight"].norm() < 1e-3 * golden["fc.weight"].norm()
    assert expect(DIVERGED, at=["adapter"]).causes[0].phase == "backward"


KINKS = {
    "relu": F.relu,
    "maximum": lambda x: torch.maximum(x, x.flip(-1)),
    "amax": lambda x: x - x.amax(-1, keepdim=True),
}


@LEVELS
@pytest.mark.parametrize("kink", KINKS)
def test_a_gradient_that_rounding_sends_the_other_way_at_a_kink_is_clear(kink, level):
    x = data(128, 16)

    def build(is_target):
        return in_bfloat16(mlp(act=Apply(KINKS[kink])), is_target)

    def slopes(is_target):
        torch.manual_seed(0)
        model = build(is_target)
        hidden = model.fc1(input_for(model, x))
        return torch.autograd.grad(model.act(hidden).sum(), hidden)[0]

    assert apart(slopes(False), slopes(True)) > 0.02
    backward(build, x, level)
    expect(CLEAR)


def test_a_gradient_that_only_an_unseen_kink_would_explain_is_not_clear():
    x = data(128, 16)

    def lose_some(hidden):
        inner = 2 * hidden
        inner.register_hook(lambda gradient: gradient * (torch.arange(len(x)) % 64 > 0)[:, None])
        return inner.tanh()

    def build(is_target):
        return in_bfloat16(mlp(act=Apply(lose_some if is_target else lambda x: (2 * x).tanh())), is_target)

    backward(build, x, "L0")
    assert "record both runs at level mix" in expect(NOT_CLEAR).details.notes[0]


class PartlyTrained(nn.Module):
    """A linear layer with three rows as parameters and the rest as plain tensors."""

    def __init__(self, layer):
        super().__init__()
        weight, bias = layer.weight.detach(), layer.bias.detach()
        self.weight, self.bias = nn.Parameter(weight[:3].clone()), nn.Parameter(bias[:3].clone())
        self.other_weight, self.other_bias = weight[3:].clone(), bias[3:].clone()

    def forward(self, x):
        return torch.cat([F.linear(x, self.weight, self.bias), F.linear(x, self.other_weight, self.other_bias)], -1)


@pytest.mark.parametrize("level", ["L0", "L1", "mix"])
def test_a_layer_that_trains_only_some_of_its_rows_is_not_clear_in_either_direction(level):
    def build(is_target):
        norm, layer = nn.LayerNorm(8), nn.Linear(8, 6)
        return nn.Sequential(norm, PartlyTrained(layer) if is_target else layer)

    golden, target = backward(build, data(4, 8), level)
    assert (len(golden["1.weight"]), len(target["1.weight"])) == (6, 3)
    expect(NOT_CLEAR, at=["1"])
    expect(NOT_CLEAR, at=["1"], target="golden", golden="target")


class _LosesGradient(torch.autograd.Function):
    @staticmethod
    def forward(context, x, factor):
        context.factor = factor
        return x.tanh()

    @staticmethod
    def backward(context, gradient):
        return gradient * context.factor, None


@pytest.mark.parametrize("factor", [0.0, 1e-6])
def test_a_vanishing_gradient_of_an_unpaired_op_is_not_taken_for_a_cancellation(factor):
    def build(is_target):
        return mlp(post=Apply(lambda x: _LosesGradient.apply(x, factor) if is_target else x.tanh()))

    golden, target = backward(build, X, "mix")
    assert apart(golden["head.weight"], target["head.weight"]) > 0.99
    expect(DIVERGED, at=["post"])


def test_layers_that_run_untracked_are_named_as_one():
    def build(is_target):
        body = chain(first=nn.Linear(16, 16), second=nn.Linear(16, 16))
        body.forward = torch.no_grad()(body.forward) if is_target else body.forward
        return chain(body=body, head=nn.Linear(16, 8))

    backward(build, X, "mix")
    expect(DIVERGED, at=["body"], says="no_grad")


def test_one_flipped_element_does_not_excuse_a_gradient_that_is_wrong_in_every_row():
    def run(folder, is_target):
        model, labels = mlp(), torch.arange(8)
        record(
            folder, model, lambda: F.cross_entropy(model(X) * (1.1 if is_target else 1), labels).backward(), level="L0"
        )
        return model.head.weight.grad

    assert apart(*both(run)) > 0.05
    expect(DIVERGED, at=[""])
