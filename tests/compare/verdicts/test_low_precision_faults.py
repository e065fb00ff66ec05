"""Faults that are about as large as the drift of bfloat16, and would pass a general gain."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from benchmarks.effects.kernel_faults import Site, planted
from tests.compare.verdicts.models import Apply, chain, in_bfloat16
from tests.compare.verdicts.runs import CLEAR, DIVERGED, apart, both, data, expect, forward, record, tokens

X = data(4, 16, 64)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.act, self.down = nn.LayerNorm(64), nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 64)

    def forward(self, x):
        return x + self.down(self.act(self.up(self.norm(x))))


def blocks(is_target, **last):
    return in_bfloat16(chain(body=nn.Sequential(*(Block() for _ in range(8))), **last), is_target)


@pytest.mark.parametrize("level", ["L0", "mix"])
@pytest.mark.parametrize(
    ("site", "kind", "size", "says"),
    [
        (Site("body.7.norm", "native_layer_norm", 0), "factor", 0.02, "times the golden"),
        (Site("body.7.up", "addmm", 0), "offset", 0.01, "offset|plus"),
        (Site("body.7.down", "addmm", 0), "noise", 0.035, "another result"),
        (Site("body.7.norm", "native_layer_norm", 0), "few tokens", 0.12, "rows?"),
    ],
)
def test_a_fault_inside_a_kernel(site, kind, size, says, level):
    def run(folder, is_target):
        model = blocks(is_target)
        with planted(model, site, kind, size if is_target else 0.0):
            return record(folder, model, lambda: model(X.bfloat16() if is_target else X), level=level)

    assert apart(*both(run)) < 0.015
    cause = expect(DIVERGED, at=(site.module,), says=says, never_says="is rounded to").causes[0]
    assert cause.evidence["terms"].keys() >= {"inherited", "rounding"}


@pytest.mark.parametrize("level", ["L0", "mix"])
def test_the_healthy_model_is_close(level):
    assert apart(*forward(blocks, X, level)) > 0.004
    expect(CLEAR)


def test_each_token_gets_a_little_of_the_one_before():
    forward(lambda bad: blocks(bad, leak=Apply(lambda x: x + 0.025 * x.roll(1, 1) if bad else x.clone())), X)
    expect(DIVERGED, at=("leak",), never_says="is rounded to")


def test_a_few_gross_elements_in_a_large_tensor():
    def spoil(x):
        with torch._C.DisableTorchFunction():
            x.view(-1)[[5, 70_000]] = 30.0
        return x

    def build(is_target):
        convolution = nn.Conv2d(3, 64, 3, padding=1)
        convolution.forward = lambda x: (spoil if is_target else lambda y: y)(nn.Conv2d.forward(convolution, x))
        return in_bfloat16(chain(convolution=convolution, pool=nn.AvgPool2d(4)), is_target)

    forward(build, data(16, 3, 64, 64), "L0")
    expect(DIVERGED, at=("convolution",))


def test_one_token_gets_no_gradient():
    ids = tokens(8, 256, below=2000)

    def run(folder, is_target):
        model = in_bfloat16(chain(embed=nn.Embedding(2000, 16), head=nn.Linear(16, 50)), is_target)
        if is_target:
            model.embed.weight.register_hook(lambda gradient: gradient.index_fill(0, ids[0, :2], 0))
        record(folder, model, lambda: F.cross_entropy(model(ids).flatten(0, 1).float(), ids.flatten() % 50).backward())
        return model.embed.weight.grad

    assert apart(*both(run)) < 0.08
    expect(DIVERGED, at=("embed",), never_says="is rounded to")


class Gate(nn.Module):
    def __init__(self, slope, is_read):
        super().__init__()
        self.up, self.down, self.slope, self.is_read = nn.Linear(64, 64), nn.Linear(64, 64), slope, is_read

    def forward(self, x):
        hidden = self.up(x)
        shifted = hidden + (self.slope if self.is_read else 1.0) * hidden.roll(1, -1)
        return self.down(shifted - hidden.roll(2, -1))


@pytest.mark.parametrize(("is_read", "verdicts"), [(True, DIVERGED), (False, CLEAR)])
def test_unrecorded_code_whose_constant_differs_gets_no_wide_gain(is_read, verdicts):
    forward(lambda is_target: blocks(is_target, gate=Gate(1.085 if is_target else 1.0, is_read)), X, level="L0")
    expect(verdicts, at=["gate"], says="slope is 1.085 here")
