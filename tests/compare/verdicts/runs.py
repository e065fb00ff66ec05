"""Record a pair of runs and hold its verdict to the right one.

Each test checks its premise without msprobe, by `apart` or `torch.equal`: that the runs really differ, or agree.
"""

import re
from functools import partial

import pytest
import torch
from torch.nn import functional as F

from msprobe import compare
from msprobe.pytorch import PrecisionDebugger

CLEAR = ("identical", "close")
DIVERGED = ("diverged",)
NOT_CLEAR = ("diverged", "inconclusive")
NO_ALARM = (*CLEAR, "inconclusive")

LEVELS = pytest.mark.parametrize("level", ["L0", "mix"])


def expect(verdicts, at=(), says="", never_says="", target="target", golden="golden", **options):
    """If there is a cause, the first must lie `at` one of these modules, and its message fit the patterns."""
    __tracebackhide__ = True
    result = compare(target, golden, workers=1, **options)
    got = f"got {result!r} {result.details.notes}"
    assert result.verdict in verdicts, f"expected {' or '.join(verdicts)}, {got}"
    for cause in result.causes[:1]:
        assert not at or cause.module in at, f"expected a cause in {at}, {got}"
        assert re.search(says, cause.message, re.IGNORECASE), f"expected a reason like /{says}/, {got}"
        assert not (never_says and re.search(never_says, cause.message)), f"expected no /{never_says}/, {got}"
    return result


def apart(a, b):
    """The error as msprobe defines it: the norm of the difference over the larger norm."""
    a, b = a.detach().double(), b.detach().double()
    return float((a - b).norm() / max(a.norm(), b.norm()))


def data(*shape, seed=1):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def tokens(*shape, below, seed=3):
    return torch.randint(below, shape, generator=torch.Generator().manual_seed(seed))


X, Y = data(8, 16), data(8, 8, seed=2)


def record(folder, model, *steps, rank_id=None, level="mix", debugger_class=PrecisionDebugger):
    """Record each function as one step, and return what the last one returns."""
    debugger = debugger_class(dump_path=folder, level=level)
    try:
        for step in steps:
            debugger.start(model, rank_id=rank_id)
            result = step()
            debugger.stop()
            debugger.step()
    finally:
        debugger.close()
    return result


def both(run):
    """The results of `run(folder, is_target)` for the golden run and the target, from one seed."""
    results = []
    for folder in ("golden", "target"):
        torch.manual_seed(0)
        results.append(run(folder, folder == "target"))
    return results


def input_for(model, x):
    return x.to(next(model.parameters()).dtype) if x.is_floating_point() else x


def forward(build, x=X, level="mix"):
    """Record one call of `build(is_target)` for each run, and return the outputs."""

    def run(folder, is_target):
        model = build(is_target)
        return record(folder, model, partial(model, input_for(model, x)), level=level)

    return both(run)


def backward(build, x=X, level="mix"):
    """Record a forward and a backward pass of `build(is_target)` for each run, and return the gradients by name."""

    def run(folder, is_target):
        model = build(is_target)
        given = input_for(model, x)
        record(folder, model, lambda: (model(given).float() - 1).square().mean().backward(), level=level)
        return {name: weight.grad for name, weight in model.named_parameters()}

    return both(run)


def joined(tensors):
    return torch.cat([tensor.detach().double().flatten() for tensor in tensors])


def sgd_steps(model, count):
    """One function for each step of training, each with its own batch."""
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def step(x):
        optimizer.zero_grad()
        output = model(x)
        F.mse_loss(output, Y).backward()
        optimizer.step()
        return output

    return [partial(step, data(8, 16, seed=10 + number)) for number in range(count)]
