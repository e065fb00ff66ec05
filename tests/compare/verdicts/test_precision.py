"""Rounding that the dtypes do not tell: TF32 convolutions, and the floor that `reference` measures."""

import contextlib
import json
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from msprobe import MsprobeError, compare
from tests.compare.verdicts.models import Apply, chain, deep_model, in_bfloat16, mlp
from tests.compare.verdicts.runs import (
    CLEAR,
    DIVERGED,
    LEVELS,
    X,
    Y,
    apart,
    backward,
    both,
    data,
    expect,
    forward,
    input_for,
    record,
)


def to_tf32(value):
    if not isinstance(value, torch.Tensor):
        return value
    return ((value.contiguous().view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)


class Tf32Convolutions(TorchDispatchMode):
    """Rounds the operands to ten bits of mantissa inside the kernel, as a GPU does, where no recorder sees it."""

    OPERANDS = {torch.ops.aten.convolution.default: 2, torch.ops.aten.convolution_backward.default: 3}

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        count = self.OPERANDS.get(function, 0)
        with torch._C.DisableTorchFunction():
            return function(*map(to_tf32, args[:count]), *args[count:], **(kwargs or {}))


def convolving_in_tf32(level, is_declared, activation=nn.GELU):
    images = data(4, 3, 12, 12)

    def run(folder, is_target):
        first, second, act = nn.Conv2d(3, 8, 3), nn.Conv2d(8, 8, 3), activation() if is_target else nn.GELU()
        model = chain(conv1=first, act=act, conv2=second, flat=nn.Flatten(), head=nn.Linear(512, 8))

        def step():
            output = model(images)
            F.mse_loss(output, Y[:4]).backward()
            return output

        with Tf32Convolutions() if is_target else contextlib.nullcontext():
            return record(folder, model, step, level=level)

    outputs = both(run)
    path = Path("target/step0/rank0/dump.json")
    dump = json.loads(path.read_text())
    dump["environment"]["tf32_conv"] = is_declared
    path.write_text(json.dumps(dump))
    return outputs


@LEVELS
def test_convolutions_in_tf32_are_clear_where_the_environment_allows_them(level):
    assert 1e-4 < apart(*convolving_in_tf32(level, is_declared=True)) < 1e-3
    expect(CLEAR)


@LEVELS
def test_convolutions_in_tf32_are_blamed_where_the_environment_does_not_allow_them(level):
    convolving_in_tf32(level, is_declared=False)
    expect(DIVERGED, at=["conv1"])


@LEVELS
def test_a_fault_behind_convolutions_in_tf32(level):
    assert apart(*convolving_in_tf32(level, is_declared=True, activation=nn.SiLU)) > 0.05
    expect(DIVERGED, at=["act"])


def three_runs(golden, target, dtype, x):
    """How far the golden run and the target are from the reference, which is the golden model in float64."""
    outputs = []
    for folder, build in {"reference": golden, "golden": golden, "target": target}.items():
        torch.manual_seed(0)
        model = build().to(torch.float64 if folder == "reference" else dtype)
        outputs.append(record(folder, model, partial(model, input_for(model, x))))
    return apart(outputs[0], outputs[1]), apart(outputs[0], outputs[2])


def test_a_target_that_is_as_far_from_the_reference_as_the_golden_run_is_clear():
    def chaotic(is_spelled_out):
        model = deep_model(torch.tanh, depth=24, gain=3)
        if is_spelled_out:
            model.fc0.forward = lambda x: x @ model.fc0.weight.T + model.fc0.bias
        return model

    golden, target = three_runs(partial(chaotic, False), partial(chaotic, True), torch.bfloat16, data(32, 32))
    assert golden > 0.2 and 0.5 < target / golden < 2 and target != golden
    expect(CLEAR, reference="reference")


def test_a_small_fault_stands_out_beside_the_distance_of_the_golden_run():
    def faulty():
        return mlp(act=Apply(lambda x: x * torch.sigmoid(1.3 * x)))

    golden, target = three_runs(partial(mlp, act=Apply(F.gelu)), faulty, torch.bfloat16, data(64, 16))
    assert 8 * golden < target < 0.1
    expect(DIVERGED, at=["act"], reference="reference")


def normalising(variance):
    def normalise(x):
        return (x - x.mean(-1, keepdim=True)) / variance(x).sqrt()

    return lambda: chain(shift=Apply(lambda x: x + 100), norm=Apply(normalise), head=nn.Linear(16, 8))


STABLE = normalising(lambda x: x.var(-1, correction=0, keepdim=True))
CANCELLING = normalising(lambda x: x.square().mean(-1, keepdim=True) - x.mean(-1, keepdim=True).square())


def test_a_target_that_is_nearer_to_the_reference_than_the_golden_run_is_clear():
    golden, target = three_runs(CANCELLING, STABLE, torch.float32, X)
    assert golden > 30 * target
    expect(CLEAR, reference="reference")


def test_a_formula_that_loses_precision_is_blamed_beside_a_reference():
    golden, target = three_runs(STABLE, CANCELLING, torch.float32, X)
    assert target > 30 * golden
    expect(DIVERGED, at=["norm"], reference="reference")


def test_a_reference_that_does_not_exist_is_refused():
    forward(lambda _: mlp())
    with pytest.raises(MsprobeError, match="nowhere"):
        compare("target", "golden", reference="nowhere")


def test_a_call_that_magnifies_rounding_beyond_the_results_bound_is_named():
    def run(folder, is_target):
        model = chain(waves=Apply(lambda t: (t.float() * torch.linspace(0.5, 1, 16)).sin()), head=nn.Linear(16, 8))
        model.head.bfloat16().register_forward_pre_hook(lambda _, given: given[0].bfloat16())
        times = 900 + 10 * data(32, 1)
        return record(folder, model, partial(model, times.bfloat16() if is_target else times))

    assert apart(*both(run)) > 0.4
    expect(DIVERGED, at=["waves"], says="magnifies.*bfloat16 here")


@LEVELS
def test_a_norm_whose_gradient_is_summed_in_bfloat16_over_many_rows_is_clear(level):
    x = data(512, 16)

    def build(is_target):
        return in_bfloat16(chain(fc=nn.Linear(16, 16), norm=nn.LayerNorm(16), head=nn.Linear(16, 8)), is_target)

    golden, target = backward(build, x, level)
    assert apart(golden["norm.bias"], target["norm.bias"]) > 0.05
    expect(CLEAR)
