"""Code that runs outside the model's call, or whose effect stays outside the model."""

from functools import partial

import pytest
import torch

from tests.compare.verdicts.models import Apply, mlp
from tests.compare.verdicts.runs import NOT_CLEAR, X, apart, both, expect, record


@pytest.mark.parametrize(
    ("golden", "target"),
    [(lambda x: x, lambda x: x * 2), (lambda x: x.log_softmax(-1), lambda x: x.softmax(-1))],
    ids=["in_one_run_only", "another_op"],
)
def test_the_last_op_of_the_step(golden, target):
    def run(folder, is_target):
        model = mlp()
        return record(folder, model, lambda: (target if is_target else golden)(model(X)))

    assert apart(*both(run)) > 0.3
    expect(NOT_CLEAR, at=[""])


def test_a_constant_that_changes_state_outside_the_model():
    def run(folder, is_target):
        state = {"mean": torch.ones(8)}

        def track(x):
            state["mean"] = state["mean"] * (0.5 if is_target else 0.9) + x.detach().mean(0)
            return x

        model = mlp(track=Apply(track))
        record(folder, model, partial(model, X))
        return state["mean"]

    assert apart(*both(run)) > 0.2
    expect(NOT_CLEAR, at=["track"])


def test_the_code_of_a_root_whose_forward_is_called_directly():
    def run(folder, is_target):
        model = Apply(lambda x: model.body(x).tanh() if is_target else model.body(x))
        model.body = mlp()
        return record(folder, model, partial(model.forward, X))

    assert apart(*both(run)) > 0.1
    expect(NOT_CLEAR, at=[""])
