"""A factor on the loss is a loss scale if it is gone again in the update."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from msprobe_core.numerics.loss_scale import guess_loss_scale
from tests.compare.verdicts.models import mlp
from tests.compare.verdicts.runs import CLEAR, DIVERGED, X, Y, apart, both, expect, joined, record

EVERY_LEVEL = pytest.mark.parametrize("level", ["L0", "L1", "mix"])


def train(step_of, level="mix"):
    """`step_of(model, optimizer, is_target)` makes one step. Returns how far the two updates are apart."""

    def run(folder, is_target):
        model = mlp()
        optimizer, before = torch.optim.SGD(model.parameters(), 0.1), joined(model.parameters())
        record(folder, model, lambda: step_of(model, optimizer, is_target), level=level)
        return joined(model.parameters()) - before

    return apart(*both(run))


def scaled(model, optimizer, scale, unscale=None, clip=None, dtype=torch.float32):
    with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
        loss = F.mse_loss(model(X).float(), Y)
    (loss if scale == 1 else loss * scale).backward()
    for weight in model.parameters():
        if (unscale or scale) != 1:
            weight.grad.div_(unscale or scale)
    if clip:
        nn.utils.clip_grad_norm_(model.parameters(), clip)
    optimizer.step()


@EVERY_LEVEL
@pytest.mark.parametrize("scales", [(1, 1024.0), (512.0, 1024.0), (1000.0, 1), (1000.0, 1024.0), (1, 0.25)], ids=str)
def test_a_scale_by_hand_is_clear(scales, level):
    assert train(lambda model, optimizer, is_target: scaled(model, optimizer, scales[is_target]), level) < 1e-5
    expect(CLEAR)


@EVERY_LEVEL
@pytest.mark.parametrize("clip", [None, 0.01])
def test_two_scales_in_float16_are_clear(clip, level):
    def step(model, optimizer, is_target):
        scaled(model, optimizer, 1000.0 if is_target else 512.0, clip=clip, dtype=torch.float16)

    assert train(step, level) < 0.01
    expect(CLEAR)


@EVERY_LEVEL
@pytest.mark.parametrize("scale_by_hand", [None, 8.0])
def test_a_grad_scaler_against_another_scale_is_clear(scale_by_hand, level):
    def step(model, optimizer, is_target):
        if scale_by_hand and not is_target:
            return scaled(model, optimizer, scale_by_hand)
        scaler = torch.amp.GradScaler("cpu", init_scale=1024 if is_target else 512)
        scaler.scale(F.mse_loss(model(X), Y)).backward()
        scaler.step(optimizer)
        return scaler.update()

    assert train(step, level) < 1e-5
    expect(CLEAR)


@EVERY_LEVEL
def test_a_scale_that_an_update_by_hand_removes_is_clear(level):
    def step(model, _, is_target):
        scale = 16.0 if is_target else 1.0
        F.mse_loss(model(X), Y).backward(torch.tensor(scale))
        for weight in model.parameters():
            weight.data.sub_(weight.grad, alpha=0.1 / scale)

    assert train(step, level) < 1e-5
    expect(CLEAR)


@EVERY_LEVEL
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("unscale", [1, 512.0, 1000.0])
def test_a_scale_that_is_not_wholly_removed(unscale, dtype, level):
    def step(model, optimizer, is_target):
        scaled(model, optimizer, *((1024.0, unscale) if is_target else (1,)), dtype=dtype)

    assert train(step, level) > 0.02
    expect(DIVERGED)


@EVERY_LEVEL
def test_clipping_does_not_turn_a_factor_into_a_scale(level):
    """The updates agree in this step, and would not in one whose gradients are small."""
    assert (
        train(lambda model, optimizer, is_target: scaled(model, optimizer, 4 if is_target else 1, 1, 0.01), level)
        < 1e-4
    )
    expect(DIVERGED)


@pytest.mark.parametrize(("ratio", "scale"), [(65_000, 65_536), (1 / 63, 1 / 64), (32, 1), (100, 1), (0, 1)])
def test_the_guess(ratio, scale):
    assert guess_loss_scale(ratio) == scale


class _Spelt(nn.Linear):
    def forward(self, x):
        return x @ self.weight.T + self.bias


def test_a_loss_that_is_not_averaged_is_not_blamed_on_a_layer_that_is_written_differently():
    def run(folder, is_target):
        model = nn.Sequential(nn.Linear(16, 32), nn.SiLU(), (_Spelt if is_target else nn.Linear)(32, 8))

        def step():
            loss = (model(X) - Y).square().mean() if is_target else F.mse_loss(model(X), Y)
            loss.backward(torch.tensor(1.0 if is_target else 0.25))

        record(folder, model, step)
        return model[0].weight.grad

    assert apart(*both(run)) > 0.7
    assert {cause.module for cause in expect(DIVERGED).causes} == {""}
