"""`max_error`: the change in the results that a user accepts."""

import copy
import json

import pytest
import torch
from torch import nn

import msprobe
from msprobe.pytorch import PrecisionDebugger
from msprobe_core.cli import main


class Net(nn.Module):
    def __init__(self, approximate="none", dropout=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.fc, self.norm, self.act = nn.Linear(16, 32), nn.BatchNorm1d(32), nn.GELU(approximate)
        self.drop, self.head = nn.Dropout(dropout), nn.Linear(32, 4)
        self.more = lambda y: y

    def forward(self, x):
        return self.more(self.head(self.drop(self.act(self.norm(self.fc(x))))))


X = torch.randn(12, 16, generator=torch.Generator().manual_seed(1))


def record(folder, net, steps=1, lr=0.01):
    optimizer = torch.optim.SGD(net.parameters(), lr)
    debugger = PrecisionDebugger(dump_path=folder, level="mix", model=net)
    for _ in range(steps):
        with debugger:
            optimizer.zero_grad()
            output = net(X.to(net.fc.weight.dtype))
            (output[0] if isinstance(output, tuple) else output).square().mean().backward()
            optimizer.step()
    debugger.close()
    return folder


@pytest.fixture(scope="module")
def golden(tmp_path_factory):
    return record(tmp_path_factory.mktemp("golden"), Net())


@pytest.fixture(params=["dumps", "models"])
def against_golden(request, golden, tmp_path):
    if request.param == "models":
        return lambda net, **options: msprobe.compare_models(net, Net(), X, **options)
    return lambda net, **options: msprobe.compare(record(tmp_path, net), golden, **options)


def test_a_cause_is_accepted_up_to_the_limit(against_golden):
    assert against_golden(Net("tanh")).verdict == "diverged"
    result = against_golden(Net("tanh"), max_error=1e-2)
    tolerance = result.details.tolerance
    assert result.verdict == "close" and [cause.module for cause in tolerance.accepted] == ["act"]
    assert "within max_error=0.01" in str(result) and "accepts 1 cause, the first in act" in str(result)
    assert "only by rounding" not in str(result)
    result = against_golden(Net("tanh"), max_error=0.9 * tolerance.largest_change.error)
    assert result.causes[0].module == "act" and "is exceeded" in str(result)


def test_it_limits_rounding_too(against_golden):
    assert against_golden(Net(), max_error=1e-9).verdict == "identical"
    assert against_golden(Net().double(), max_error=1e-5).verdict == "close"  # `fc.bias` has a gradient of mere noise
    result = against_golden(Net().bfloat16(), max_error=1e-4)
    assert result.verdict == "inconclusive" and result.doubts[0].reason == "beyond_max_error"


def frozen_bias(net):
    net.head.bias.requires_grad_(False)


def wrong_small_gradient(net):
    net.norm.bias.register_hook(lambda gradient: gradient * 2)


def further_output(net):
    net.more = lambda y: (y, y.exp())


def other_shape(net):
    net.more = lambda y: y[:-1]


def other_state(net):
    net.norm.momentum = 0.5


def one_nan(net):
    net.head.weight.data[0, 0] = torch.nan


@pytest.mark.parametrize(
    "fault", [frozen_bias, wrong_small_gradient, further_output, other_shape, other_state, one_nan]
)
def test_a_small_cause_hides_no_other(against_golden, fault):
    fault(net := Net("tanh"))
    result = against_golden(net, max_error=0.1)
    assert result.verdict == "diverged" and not result.details.tolerance.accepted


def test_it_excuses_nothing_that_was_not_compared(golden, tmp_path, peer_samples):
    longer = msprobe.compare(record(tmp_path / "longer", Net("tanh"), steps=2), golden, max_error=0.1)
    assert not longer and "not everything was compared" in str(longer)
    faster = msprobe.compare(record(tmp_path / "faster", Net(), lr=0.0101), golden, max_error=0.1)
    assert not faster and "the optimizer's step differs" in str(faster)
    dropout = msprobe.compare_models(Net(dropout=0.5), Net(dropout=0.1), X, max_error=0.1)
    assert not dropout and "dropout differs" in str(dropout)


def test_a_plain_function_is_held_to_it():
    net = Net().eval()
    rough = copy.deepcopy(net)
    assert msprobe.compare_models(lambda x: rough(x) * 1.01, net, X, max_error=0.02)
    assert not msprobe.compare_models(lambda x: rough(x) * 1.03, net, X, max_error=0.02)


def test_the_command(golden, tmp_path, capsys):
    arguments = ["compare", "-tp", record(tmp_path / "target", Net("tanh")), "-gp", golden, "-o", tmp_path, "--check"]
    assert main([*map(str, arguments), "--max_error", "0.01"]) == 0
    assert json.loads((tmp_path / "verdict.json").read_text())["tolerance"]["accepted"][0]["module"] == "act"
    assert "max_error is 0.01" in capsys.readouterr().out
    for bad in (["0"], ["nan"], ["2"], ["0.1", "--exact"]):
        assert main([*map(str, arguments), "--max_error", *bad]) == 2
