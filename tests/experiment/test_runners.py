"""`compare_models` with models that are runners, against each other and against PyTorch."""

from collections import OrderedDict

import numpy as np
import pytest
import torch

import msprobe
from msprobe_core.experiment.runner import ModuleOutput, Runner
from msprobe_core.testing import RunnerConformance

RANDOM = np.random.default_rng(0)
X, FIRST, SECOND = (RANDOM.normal(size=shape).astype(np.float32) / 2 for shape in ((6, 8), (8, 8), (8, 8)))


class Net(Runner):
    """`fault` names the part that is wrong."""

    has_gradients = True

    def __init__(self, first=FIRST, second=SECOND, fault=None, ops=False):
        self.first, self.second, self.fault, self.ops = first, second, fault, ops

    def factor(self, part):
        return np.float32(1.05 if part == self.fault else 1)

    def run(self, inputs, replacements, dump):
        self.calls = {}

        def layer(path, kind, x, y, **parameters):
            if self.ops:
                dump.add_op(path, kind.lower(), {"input": x}, y, parameters)
            self.calls[path] = dump.add_call(path, "", x, y, parameters)
            return replacements.get(ModuleOutput(path, 0, 0), y)

        (self.x,) = inputs
        hidden = layer("first", "Linear", self.x, self.x @ self.first.T, weight=self.first)
        self.active = layer("act", "Tanh", hidden, np.tanh(hidden) * self.factor("forward"))
        y = layer("second", "Linear", self.active, self.active @ self.second.T, weight=self.second)
        self.calls[""] = dump.add_call("", "Net", self.x, y)
        return y * self.factor("unrecorded")

    def differentiate(self, gradients, dump):
        (of_y,) = gradients
        of_active = of_y @ self.second
        of_hidden = of_active * (1 - self.active**2) * self.factor("backward")
        dump.add_gradients(self.calls["second"], of_y, of_active, {"weight": of_y.T @ self.active})
        dump.add_gradients(self.calls["act"], of_active, of_hidden)
        dump.add_gradients(self.calls["first"], of_hidden, of_hidden @ self.first, {"weight": of_hidden.T @ self.x})
        dump.add_gradients(self.calls[""], of_y, of_hidden @ self.first)


class TestNet(RunnerConformance):
    framework = "numpy"
    test_each_run_of_a_program_is_a_step_and_keeps_its_bits = None  # it is no plugin's

    def model(self, first, second):
        return Net(first, second)


def torch_net():
    layers = OrderedDict(first=torch.nn.Linear(8, 8, False), act=torch.nn.Tanh(), second=torch.nn.Linear(8, 8, False))
    layers["first"].weight.data, layers["second"].weight.data = torch.tensor(FIRST), torch.tensor(SECOND)
    return torch.nn.Sequential(layers)


@pytest.mark.parametrize("ops", [False, True])
def test_a_runner_is_compared_with_pytorch_on_either_side(ops):
    for pair in ((Net(ops=ops), torch_net()), (torch_net(), Net(ops=ops))):
        result = msprobe.compare_models(*pair, torch.tensor(X))
        assert result, result
        assert "gradients" in result.details.results
    for phase in ("forward", "backward"):
        for pair in ((Net(fault=phase, ops=ops), torch_net()), (torch_net(), Net(fault=phase, ops=ops))):
            result = msprobe.compare_models(*pair, X)
            assert [(cause.module, cause.phase) for cause in result.causes] == [("act", phase)], result


def test_replacements_tell_whether_the_list_of_causes_is_whole():
    assert msprobe.compare_models(Net(fault="forward"), Net(), X).details.complete is True
    result = msprobe.compare_models(Net(FIRST * 2, fault="unrecorded"), Net(), X, gradients=False)
    assert result.causes[0].module == "first" and result.details.complete is False


def test_an_output_that_the_dump_lacks_is_still_compared():
    result = msprobe.compare_models(Net(fault="unrecorded"), Net(), X)
    assert result.verdict == "inconclusive" and "output.0" in result.doubts[0].message


def test_a_runner_without_gradients_gives_a_forward_comparison_and_says_so():
    runner = Net(fault="backward")
    runner.has_gradients = False
    result = msprobe.compare_models(runner, torch_net(), X)
    assert result and "only the forward pass" in str(result)
    assert len(result.rows())


@pytest.mark.parametrize(
    ("options", "message"),
    [({"copy_weights": True}, "copy_weights"), ({"loss": sum}, "loss"), ({"call": print}, "call"), ({}, "failed")],
)
def test_what_a_runner_cannot_do_is_named(options, message):
    with pytest.raises(msprobe.MsprobeError, match=message):
        msprobe.compare_models(Net(), Net(), X if options else (X, X), **options)
