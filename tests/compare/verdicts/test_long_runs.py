"""Over many steps the weights drift apart. That raises no alarm, and excuses no fault."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from msprobe.pytorch import PrecisionDebugger
from tests.compare.verdicts.runs import CLEAR, DIVERGED, apart, data, expect, joined

LAST = 24


def train(folder, precision="float32", steps=range(LAST - 4, LAST + 1), faults=None, at=LAST, scale=1.0, rate=1e-3):
    """Convolutions have a bias before their norm. `faults` has a function for some moments of the step `at`."""
    torch.manual_seed(0)
    dtype = torch.float64 if precision == "float64" else torch.float32
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(128, 32), nn.ReLU()
    model = nn.Sequential(*layers, nn.Linear(32, 4)).to(dtype)
    optimizer = torch.optim.Adam(model.parameters(), rate)
    debugger = PrecisionDebugger(dump_path=folder, level="L0", model=model, step=list(steps))
    for step in range(max(steps) + 1):

        def reach(moment, step=step):
            if step == at and moment in (faults or {}):
                faults[moment](model, optimizer)

        x = data(16, 3, 6, 6, seed=step).to(dtype)
        reach("start")
        with debugger:
            with torch.autocast("cpu", enabled=precision == "autocast"):
                loss = F.cross_entropy(model(x), x.flatten(1)[:, :4].argmax(1))
            loss.backward(torch.tensor(scale, dtype=loss.dtype))
            for weight in model.parameters():
                weight.grad.div_(scale)
            reach("gradients")
            optimizer.step()
            optimizer.zero_grad()
            reach("end")
    debugger.close()
    return model


@pytest.fixture(scope="module")
def golden(tmp_path_factory):
    folder = tmp_path_factory.mktemp("golden")
    train(folder)
    return folder


def times(layer, factor):
    forward = layer.forward
    layer.forward = lambda x: forward(x) * factor


def doubled_gradient(layer):
    forward = layer.forward
    layer.forward = lambda x: forward(2 * x - x.detach())


@pytest.mark.parametrize("precision", ["float64", "autocast"])
def test_training_from_the_first_step_is_clear(precision):
    ours, theirs = train("target", precision, range(30), rate=2e-3), train("golden", steps=range(30), rate=2e-3)
    assert apart(ours[0].bias, theirs[0].bias) > 0.01
    expect(CLEAR)


def test_a_bias_that_has_wandered_is_no_cause_where_the_recording_begins_late(golden):
    train("target", "float64")
    expect(CLEAR, golden=golden)


FAULTS = {
    "norm": ("start", lambda model, _: times(model[1], 1.1), "1"),
    "kernel": ("start", lambda model, _: times(model[4], 1.1), "4"),
    "weight_between_steps": ("start", lambda model, _: model[4].weight.data.mul_(0.99), "4"),
    "running_variance": ("start", lambda model, _: model[1].running_var.mul_(1.1), "1"),
    "state": ("start", lambda model, optimizer: optimizer.state[model[4].weight].clear(), "4"),
    "gradient": ("gradients", lambda model, _: model[6].weight.grad.mul_(0.5), "6"),
    "weight_before_the_update": ("gradients", lambda model, _: model[4].weight.data.mul_(0.999), "4"),
    "weight_after_the_update": ("end", lambda model, _: model[1].weight.data.mul_(0.999), "1"),
}


@pytest.mark.parametrize("precision", ["float64", "autocast"])
@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_at_a_late_step(name, precision, golden):
    moment, fault, module = FAULTS[name]
    train("target", precision, faults={moment: fault})
    assert expect(DIVERGED, at=[module], golden=golden).causes[0].step in (LAST - 1, LAST)


def test_a_loss_scale_takes_no_blame_for_a_fault_in_the_backward_pass():
    train("golden", steps=[0])
    train("target", steps=[0], faults={"start": lambda model, _: doubled_gradient(model[4])}, at=0, scale=0.25)
    assert [cause.module for cause in expect(DIVERGED).causes] == ["4"]


def one_wrong_step(steps):
    """Step 7 has another rate."""
    faults = {
        "gradients": lambda _, optimizer: optimizer.param_groups[0].update(lr=3e-2),
        "end": lambda _, optimizer: optimizer.param_groups[0].update(lr=1e-3),
    }
    ours, theirs = train("target", steps=steps, faults=faults, at=7), train("golden", steps=steps)
    assert apart(joined(ours.parameters()), joined(theirs.parameters())) > 0.05


@pytest.mark.parametrize(("steps", "says"), [([0, 5, 10], "between steps 5 and 10"), ([9, 10], "before step 9")])
def test_a_cause_in_steps_that_were_not_recorded(steps, says):
    one_wrong_step(steps)
    assert [cause.rule for cause in expect(DIVERGED, says=says).causes] == ["unrecorded_steps"]


def test_steps_that_were_not_recorded_are_no_cause_by_themselves():
    train("target", "float64", steps=[0, 5, 10])
    train("golden", steps=[0, 5, 10])
    expect(CLEAR)


def test_a_running_mean_of_centred_values_is_mere_noise():
    for folder, dtype in (("target", torch.float32), ("golden", torch.float64)):
        model = nn.Sequential(nn.BatchNorm1d(5), nn.BatchNorm1d(5)).to(dtype)
        with PrecisionDebugger(dump_path=folder, level="mix", model=model) as debugger:
            model(data(4, 5, 16).to(dtype))
        debugger.close()
    assert model[1].running_mean.abs().max() < 1e-12
    expect(CLEAR)
