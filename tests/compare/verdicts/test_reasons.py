"""A reason says what was measured, and claims nothing else."""

import torch
from torch import nn
from torch.nn import functional as F

from tests.compare.verdicts.models import chain, in_bfloat16, mlp
from tests.compare.verdicts.runs import CLEAR, DIVERGED, apart, expect, forward


class Saturate(nn.Module):
    def __init__(self, offset):
        super().__init__()
        self.register_buffer("gain", torch.linspace(1, 3, 16))
        self.forward = lambda x: (x * self.gain + offset).clamp(-1, 1)


def clamped(offset):
    return chain(fc=nn.Linear(16, 16), clip=Saturate(offset))


def test_values_clamped_to_one_are_no_table_of_cosines():
    assert apart(*forward(lambda is_target: in_bfloat16(clamped(0), is_target), level="L0")) < 0.01
    expect(CLEAR)


def test_a_fault_before_a_clamp_is_no_matter_of_angles():
    assert apart(*forward(lambda is_target: clamped(0.3 * is_target).bfloat16(), level="L0")) > 0.2
    expect(DIVERGED, at=["clip"], never_says="angle|sine")


def test_a_bias_that_the_layer_holds_and_does_not_use():
    def build(is_target):
        model = mlp()
        if is_target:
            model.fc2.forward = lambda x: F.linear(x, model.fc2.weight)
        return model

    assert apart(*forward(build)) > 0.1
    expect(DIVERGED, at=["fc2"], says="bias")


def test_a_missing_bias_at_l1():
    def build(is_target):
        model = mlp()
        if is_target:
            model.fc2.bias = None
        return model

    assert apart(*forward(build, level="L1")) > 0.1
    expect(DIVERGED, at=["fc2"], says="bias")
