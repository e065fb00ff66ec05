"""What rounding explains, and the faults that must not pass for it."""

import contextlib

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from tests.compare.verdicts.models import Apply, chain, deep_model, in_bfloat16, mlp
from tests.compare.verdicts.runs import CLEAR, DIVERGED, LEVELS, NOT_CLEAR, apart, data, expect, forward, input_for


class FanOut(nn.Module):
    def __init__(self, count, activation):
        super().__init__()
        self.fc, self.head = nn.Linear(16, 16), nn.Linear(16, 8)
        self.branches = nn.ModuleList(nn.Tanh() for _ in range(count))
        self.activation = activation

    def forward(self, x):
        hidden = self.activation(self.fc(x))
        return self.head(sum([branch(hidden) for branch in self.branches]) / len(self.branches))


def test_a_fault_is_as_wrong_before_a_wide_fan_out():
    assert apart(*forward(lambda is_target: FanOut(1600, F.silu if is_target else F.gelu))) > 0.02
    expect(DIVERGED, at=[""])


def test_exact_finds_a_fault_behind_a_harmless_difference_in_the_last_bit():
    def build(is_target):
        gate = Apply(lambda x: x * ((x * (1 / 3) if is_target else x / 3) > 0))
        activation = nn.SiLU() if is_target else nn.GELU()
        return chain(fc1=nn.Linear(16, 16), gate=gate, fc2=nn.Linear(16, 16), act=activation, head=nn.Linear(16, 8))

    assert apart(*forward(build)) > 0.02
    expect(DIVERGED, exact=True)


def test_a_kernel_that_returns_only_zeros():
    def build(is_target):
        model = mlp()
        if is_target:
            model.head.forward = lambda x: torch.zeros(8, 8)
        return model

    assert not forward(build)[1].any()
    expect(DIVERGED, at=["head"])


def deep_in_bfloat16(activation):
    def build(is_target):
        return deep_model(activation).bfloat16() if is_target else deep_model(lambda x: torch.tanh(3 * x))

    return forward(build, data(32, 32))


def test_a_deep_model_in_bfloat16_is_clear():
    assert apart(*deep_in_bfloat16(lambda x: torch.tanh(3 * x))) < 0.04
    expect(CLEAR)


def test_another_activation_behind_the_drift_of_a_deep_model():
    assert apart(*deep_in_bfloat16(lambda x: torch.erf(5 * x))) > 0.17
    expect(NOT_CLEAR, at=["act"])


@LEVELS
@pytest.mark.parametrize(("low_precision", "size"), [(False, 1e-3), (True, 0.2)])
def test_a_fault_in_one_token_that_the_norm_of_the_whole_tensor_hides(level, low_precision, size):
    def build(is_target):
        model = in_bfloat16(mlp(), is_target and low_precision)
        if is_target:
            factor = input_for(model, 1 + size * data(2048, 32, seed=7) * (torch.arange(2048) == 777)[:, None])
            model.fc2.forward = lambda x: F.linear(x, model.fc2.weight, model.fc2.bias) * factor
        return model

    golden, target = forward(build, data(2048, 16), level)
    assert apart(golden[777], target[777]) > size / 2 and apart(golden, target) < size / 20
    expect(DIVERGED, at=["fc2"])


class ErfWrongInOneToken(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if function is torch.ops.aten.erf.default:
            with torch._C.DisableTorchFunction():
                result[777, :4] = 0
        return result


def test_a_kernel_that_is_wrong_in_one_token_is_blamed_and_not_the_layer_that_takes_its_output():
    def build(is_target):
        kernels = ErfWrongInOneToken() if is_target else contextlib.nullcontext()

        def activation(x):
            with kernels:
                return torch.erf(x)

        return in_bfloat16(mlp(act=Apply(activation)), is_target)

    assert apart(*forward(build, data(2048, 16))) < 0.02
    expect(DIVERGED, at=["act"], says=r"erf.* row \[777\]")


class TimeMix(nn.Module):
    def __init__(self, difference):
        super().__init__()
        self.key, self.out = nn.Linear(16, 16), nn.Linear(16, 16)
        self.forward = lambda x: x[1:] + self.out(difference(self.key(x)))


@pytest.mark.parametrize(
    ("level", "difference"), [("mix", lambda x: torch.diff(x, dim=0)), ("L0", lambda x: x[1:] - x[:-1])]
)
def test_cancellation_in_bfloat16_is_clear(level, difference):
    x = 8 * data(1, 16) + 0.1 * data(32, 16, seed=4)  # neighbouring positions are nearly equal

    def build(is_target):
        return in_bfloat16(chain(mix=TimeMix(difference), norm=nn.LayerNorm(16), head=nn.Linear(16, 8)), is_target)

    target = forward(build, x, level)[1]
    torch.manual_seed(0)
    assert apart(target, build(False).double()(x.double())) < 0.01
    expect(CLEAR)


def test_a_setting_in_use_is_blamed_though_it_changes_less_than_bfloat16_rounds():
    outputs = forward(lambda is_target: mlp(norm=nn.LayerNorm(32, eps=1e-4 if is_target else 1e-5)).bfloat16())
    assert not torch.equal(*outputs)
    expect(DIVERGED, at=["norm"], says="eps")
