"""With dropout switched off no value shows its rate or its mode, so those are compared as settings."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from msprobe.pytorch import seed_all
from tests.compare.verdicts.models import Apply, chain
from tests.compare.verdicts.runs import CLEAR, DIVERGED, LEVELS, X, both, expect, forward, record


@pytest.fixture(autouse=True)
def without_dropout():
    seed_all(rm_dropout=True)
    yield
    seed_all()


def around(layer):
    return chain(fc=nn.Linear(16, 16), drop=layer, out=nn.Linear(16, 8))


def attention(rate):
    return Apply(lambda x: F.scaled_dot_product_attention(x, x, x, dropout_p=rate))


class Recurrent(nn.LSTM):
    def forward(self, x):
        return super().forward(x)[0]


@LEVELS
@pytest.mark.parametrize(
    ("layer", "says"),
    [
        (lambda is_target: nn.Dropout(0.9 if is_target else 0.1), "rate 0.9 here and runs at rate 0.1 in"),
        (lambda is_target: nn.Dropout(0.1).train(is_target), "rate 0.1 here and does not run in"),
        (lambda is_target: Apply(lambda x: F.dropout(x, 0.5, not is_target)), "does not run here"),
        (lambda is_target: attention(0.2 if is_target else 0.1), "rate 0.2 here"),
        (lambda is_target: Recurrent(16, 16, 2, dropout=0.2 if is_target else 0.1), "rate 0.2 here"),
    ],
)
def test_another_rate_or_mode_is_a_cause(layer, says, level):
    assert torch.equal(*forward(lambda is_target: around(layer(is_target)), level=level))
    assert expect(DIVERGED, at=["drop"], says=says).causes[0].rule == "removed_dropout"


def test_rates_that_are_swapped_between_layers():
    def build(is_target):
        first, second = (0.1, 0.5) if is_target else (0.5, 0.1)
        return chain(a=around(nn.Dropout(first)), b=chain(fc=nn.Linear(8, 8), drop=nn.Dropout(second)))

    forward(build)
    assert [cause.module for cause in expect(DIVERGED).causes] == ["a.drop", "b.drop"]


def test_dropout_outside_the_model():
    def run(folder, is_target):
        model = around(nn.Tanh())
        return record(folder, model, lambda: model(F.dropout(X, 0.3, training=is_target)))

    both(run)
    expect(DIVERGED, says="rate 0.3 here and does not run")


@LEVELS
def test_the_same_dropout_in_another_module_is_no_cause(level):
    def build(is_target):
        block, last = chain(fc=nn.Linear(16, 16), act=nn.Tanh()), nn.Linear(16, 8)
        if is_target:
            return chain(block=block, drop=Apply(lambda x: F.dropout(x, 0.1)), last=last)
        return chain(block=block.append(nn.Dropout(0.1)), last=last)

    forward(build, level=level)
    expect(CLEAR)


def test_rates_do_not_matter_in_evaluation():
    forward(lambda is_target: around(nn.Dropout(0.9 if is_target else 0.1)).eval())
    expect(CLEAR)


def test_compiled_code_tells_no_rates_and_is_not_held_to_any():
    def build(is_target):
        def drop(x):
            return F.dropout(x, 0.1) + 1

        return around(Apply(torch.compile(drop, backend="eager") if is_target else drop))

    forward(build)
    expect(CLEAR)


@pytest.mark.parametrize(("rate", "verdicts"), [(0.1, CLEAR), (0.3, DIVERGED)])
def test_runs_of_different_shape(rate, verdicts):
    def run(folder, is_target):
        model = around(nn.Dropout(rate if is_target else 0.1))
        with torch.no_grad():
            return torch.cat(record(folder, model, lambda: [model(x) for x in X.chunk(1 + is_target)]))

    assert torch.allclose(*both(run), atol=1e-6)
    expect(verdicts, says="rate 0.3 here and runs at rate 0.1")
