"""The gradients as the optimizer receives them, its settings, and the weights that it leaves."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from msprobe.pytorch import PrecisionDebugger
from tests.compare.verdicts.models import mlp
from tests.compare.verdicts.runs import (
    CLEAR,
    DIVERGED,
    LEVELS,
    NOT_CLEAR,
    X,
    Y,
    apart,
    both,
    expect,
    joined,
    record,
    sgd_steps,
    tokens,
)


def two_autocast_steps(factor):
    def run(folder, is_target):
        model = mlp()
        nn.init.normal_(model.head.weight, std=0.02)
        nn.init.zeros_(model.head.bias)
        optimizer = torch.optim.Adam(model.parameters(), 1e-2)
        debugger = PrecisionDebugger(dump_path=folder, level="mix", model=model)
        for number in range(2):
            if number and is_target:
                model.head.weight.data.mul_(factor)
            with debugger:
                optimizer.zero_grad()
                with torch.autocast("cpu", enabled=is_target):
                    output = model(X)
                F.mse_loss(output.float(), Y).backward()
                optimizer.step()
        debugger.close()
        return output

    return both(run)


def test_a_weight_scaled_between_steps_is_beyond_the_drift_of_bfloat16():
    assert apart(*two_autocast_steps(1.25)) > 0.15
    expect(NOT_CLEAR, at=["head"])


def test_training_under_autocast_is_clear():
    assert apart(*two_autocast_steps(1.0)) < 0.03
    expect(CLEAR)


def test_the_same_training_twice_is_identical():
    assert torch.equal(*both(lambda folder, _: record(folder, model := mlp(), *sgd_steps(model, 3))))
    expect(("identical",))


TAMPERING = {
    "scaled": lambda model: [weight.grad.mul_(0.25) for weight in model.parameters()],
    "clipped": lambda model: nn.utils.clip_grad_norm_(model.parameters(), 0.05),
    "zeroed": lambda model: model.fc2.weight.grad.zero_(),
}


@LEVELS
@pytest.mark.parametrize("how", TAMPERING)
def test_gradients_changed_before_the_update_show_within_one_step(how, level):
    def run(folder, is_target):
        model = mlp()
        optimizer, before = torch.optim.SGD(model.parameters(), 0.1), model.fc2.weight.detach().clone()

        def step():
            F.mse_loss(model(X), Y).backward()
            if is_target:
                TAMPERING[how](model)
            optimizer.step()

        record(folder, model, step, level=level)
        return model.fc2.weight - before

    assert apart(*both(run)) > 0.5
    expect(DIVERGED)


def test_float16_with_a_grad_scaler_is_clear():
    ids = tokens(4, 12, below=50)

    def run(folder, is_target):
        blocks = [nn.TransformerEncoderLayer(32, 2, 64, 0.0, "gelu", batch_first=True) for _ in range(2)]
        model = nn.Sequential(nn.Embedding(50, 32), *blocks, nn.Linear(32, 50))
        optimizer, scaler = torch.optim.AdamW(model.parameters(), 1e-3), torch.amp.GradScaler("cpu", enabled=is_target)

        def step():
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16, enabled=is_target):
                logits = model(ids)
                loss = F.cross_entropy(logits.flatten(0, 1), ids.flatten())
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            return logits

        return record(folder, model, step, step, step)

    assert apart(*both(run)) < 1e-3
    expect(CLEAR)


def regrouped_optimizer(level, undecayed=None):
    """Matrices decay and vectors do not: in two groups, and in the target with a group each, in reverse order."""

    def run(folder, is_target):
        model = mlp()
        decays = {weight: 0.1 * (weight.ndim > 1) for weight in model.parameters()}
        if is_target:
            decays |= {model.get_parameter(undecayed): 0.0} if undecayed else {}
            groups = [{"params": [weight], "weight_decay": decay} for weight, decay in reversed(decays.items())]
        else:
            groups = [{"params": [w for w in decays if decays[w] == d], "weight_decay": d} for d in (0.1, 0.0)]
        optimizer = torch.optim.AdamW(groups, 1e-3)

        def step():
            F.mse_loss(model(X), Y).backward()
            optimizer.step()

        record(folder, model, step, level=level)
        return joined(model.parameters())

    return both(run)


@LEVELS
def test_optimizer_groups_may_be_arranged_in_any_way(level):
    assert torch.equal(*regrouped_optimizer(level))
    expect(CLEAR)


@LEVELS
def test_the_weight_decay_of_one_parameter_is_named(level):
    assert not torch.equal(*regrouped_optimizer(level, undecayed="fc2.weight"))
    assert expect(DIVERGED, at=["fc2"], says="decay").causes[0].phase == "optimizer"


@pytest.mark.parametrize(("decay", "verdicts"), [(0.0, DIVERGED), (0.01, CLEAR)])
def test_adamw_by_hand_needs_its_weight_decay(decay, verdicts):
    def run(folder, is_target):
        model = mlp(act=nn.GELU())
        optimizer = torch.optim.AdamW(model.parameters(), 2e-4, weight_decay=0.01)

        def step():
            output = model(X)
            ((output - Y).square().sum() / Y.numel() * 3 / 3 if is_target else F.mse_loss(output, Y)).backward()
            if not is_target:
                return optimizer.step()
            for weight in model.parameters():
                weight.data.mul_(1 - 2e-4 * decay).sub_(2e-4 * weight.grad / (weight.grad.abs() + 1e-8))
            return None

        record(folder, model, step)
        return joined(model.parameters())

    assert (apart(*both(run)) > 1e-6) == (not decay)
    expect(verdicts, says="more in the golden run, as weight decay does")
