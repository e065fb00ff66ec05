"""The figures beside a cause are those that plain PyTorch gives."""

import pytest
import torch
from torch.nn import functional as F

from msprobe_core.report.terminal import verdict_text
from tests.compare.verdicts.models import mlp
from tests.compare.verdicts.runs import DIVERGED, X, Y, apart, both, expect, joined, record


def test_another_shape_is_no_measured_error_and_the_final_loss_has_its_own():
    labels = torch.tensor([0, 1, 2, 3, 4, 5, -100, -100])

    def run(folder, is_target):
        model = mlp()

        def step():
            loss = F.cross_entropy(model(X), labels, reduction="none" if is_target else "mean")
            loss = loss.mean() if is_target else loss
            loss.backward()
            return loss

        return record(folder, model, step)

    error = apart(*both(run))
    verdict = expect(DIVERGED, says="reduction").details
    assert verdict.results["loss"].error == pytest.approx(error, rel=1e-3)
    assert "outputs" not in verdict.results
    assert "another shape coming out" in verdict_text(verdict, None, {})


def test_stale_gradients_are_all_counted_and_measured_as_the_optimizer_receives_them():
    def run(folder, is_target):
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        if is_target:
            F.mse_loss(model(X), Y).backward()

        def step():
            F.mse_loss(model(X), Y).backward()
            optimizer.step()

        record(folder, model, step)
        return [weight.grad for weight in model.parameters()]

    golden, target = both(run)
    verdict = expect(DIVERGED, says=f"for {len(golden)} weights").details
    assert verdict.results["gradients"].error == pytest.approx(apart(joined(golden), joined(target)), rel=0.2)
