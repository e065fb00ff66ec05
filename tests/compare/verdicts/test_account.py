"""What was not compared is a doubt, and a doubt rules out an all-clear."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from benchmarks import edits
from msprobe import compare
from msprobe_core.compare.comparators import SettingsComparator
from msprobe_core.compare.rules import setup
from tests.compare.verdicts.models import mlp
from tests.compare.verdicts.runs import CLEAR, DIVERGED, NOT_CLEAR, X, Y, both, expect, forward, record

EVERY_LEVEL = pytest.mark.parametrize("level", ["L0", "L1", "mix"])


def test_only_a_clear_result_is_true():
    forward(lambda _: mlp())
    assert compare("target", "golden")
    assert not compare("golden", "golden")
    forward(lambda is_target: mlp(norm=nn.LayerNorm(32, 0.1 if is_target else 1e-5)))
    assert not compare("target", "golden")


def test_a_comparator_that_raises_is_a_doubt(monkeypatch):
    forward(lambda is_target: mlp(norm=nn.LayerNorm(32, 1.001e-5 if is_target else 1e-5)))
    expect(DIVERGED)
    monkeypatch.setattr(SettingsComparator, "objections", lambda *_: 1 / 0)
    expect(("inconclusive",), output="output")
    (doubt,) = json.loads(Path("output/verdict.json").read_text())["doubts"]
    assert doubt["reason"] == "comparator_failed"
    assert "ZeroDivisionError" in doubt["message"]


def test_a_rule_that_raises_is_a_doubt_and_the_cause_stands(monkeypatch):
    forward(lambda is_target: mlp(norm=nn.LayerNorm(32, 0.1 if is_target else 1e-5)))
    monkeypatch.setattr(setup, "RULES", (lambda _: 1 / 0, *setup.RULES))
    result = expect(DIVERGED, at=("norm",), says="eps")
    assert [doubt.reason for doubt in result.doubts] == ["rule_failed"]


def test_a_cause_leaves_a_doubt_in_the_account():
    def run(folder, is_target):
        model = mlp(norm=nn.LayerNorm(32, 0.1 if is_target else 1e-5))
        record(folder, model, *[lambda: model(X)] * (1 if is_target else 2))

    both(run)
    assert [doubt.reason for doubt in expect(DIVERGED).doubts] == ["missing_steps"]


class TwoHeads(nn.Module):
    def __init__(self, returned):
        super().__init__()
        self.first, self.second, self._returned = nn.Linear(16, 8), nn.Linear(16, 8), returned

    def forward(self, x):
        return self._returned(self.first(x), self.second(x))


normal = torch.distributions.Normal
OUTPUTS = {
    "second is short": (lambda a, b: (a, b[1:]), lambda a, b: (a, b), NOT_CLEAR),
    "second is dropped": (lambda a, b: (a,), lambda a, b: (a, b.exp()), NOT_CLEAR),
    "second is added": (lambda a, b: (a, b.exp()), lambda a, b: (a,), NOT_CLEAR),
    "an inner value is added": (lambda a, b: {"y": a + b, "b": b}, lambda a, b: {"y": a + b}, NOT_CLEAR),
    "keys are swapped": (lambda a, b: {"std": a, "mean": b}, lambda a, b: {"mean": a, "std": b}, DIVERGED),
    "keys in another order": (lambda a, b: {"std": b, "mean": a}, lambda a, b: {"mean": a, "std": b}, CLEAR),
    "tuple against dict": (lambda a, b: (a, b), lambda a, b: {"mean": a, "std": b}, CLEAR),
    "inside an object": (lambda a, b: (a, normal(a, b.exp())), lambda a, b: (a, normal(a, (b / 2).exp())), DIVERGED),
    "object against tuple": (lambda a, b: SimpleNamespace(mean=a, std=b), lambda a, b: (a, b), CLEAR),
}


@EVERY_LEVEL
@pytest.mark.parametrize(("target", "golden", "verdicts"), OUTPUTS.values(), ids=OUTPUTS)
def test_every_output_counts(target, golden, verdicts, level):
    forward(lambda is_target: TwoHeads(target if is_target else golden), level=level)
    expect(verdicts)


def mse(y):
    return F.mse_loss(y, Y)


ENDS = {
    "argmin for argmax": (lambda y: y.argmin(-1), lambda y: y.argmax(-1), NOT_CLEAR),
    "argmax of the softmax": (lambda y: y.softmax(-1).argmax(-1), lambda y: y.argmax(-1), CLEAR),
    "a number for indices": (lambda y: y.mean(), lambda y: y.argmax(-1), NOT_CLEAR),
    "loss divided": (lambda y: mse(y) / 2, mse, NOT_CLEAR),
    "another loss beside logging": (lambda y: (F.l1_loss(y, Y), y.std()), mse, NOT_CLEAR),
    "loss spelt out beside logging": (lambda y: ((y - Y).square().mean(), y.std()), mse, CLEAR),
    "logging": (lambda y: y.std().item(), lambda y: y, CLEAR),
    "loss offset in training": (lambda y: (mse(y) + 1).backward(), lambda y: mse(y).backward(), NOT_CLEAR),
}


@EVERY_LEVEL
@pytest.mark.parametrize(("target", "golden", "verdicts"), ENDS.values(), ids=ENDS)
def test_what_the_program_computes_from_the_outputs_counts(target, golden, verdicts, level):
    def run(folder, is_target):
        model = mlp()
        record(folder, model, lambda: (target if is_target else golden)(model(X)), level=level)

    both(run)
    expect(verdicts)


@pytest.mark.parametrize("seed", [*range(10), *range(12, 21), 319, 474, 1064, 1087])
def test_one_edit_of_a_program_is_never_clear_and_its_twin_is(seed, tmp_path):
    assert not edits.trial(seed, tmp_path)
