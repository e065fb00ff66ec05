import copy
import itertools

import pytest
import torch

from msprobe import compare
from msprobe.pytorch import PrecisionDebugger


def squared_loss(model, batch):
    return model(batch).float().square().mean()


@pytest.fixture
def record(tmp_path):
    """Record steps of a model and return the dump's folder."""
    numbers = itertools.count()

    def run(model, batch, loss=squared_loss, level="mix", task="statistics", steps=1, optimizer=None):
        folder = tmp_path / f"dump{next(numbers)}"
        debugger = PrecisionDebugger(task=task, dump_path=folder, level=level, model=model)
        for _ in range(steps):
            model.zero_grad()
            with debugger:
                value = loss(model, batch)
                if value.requires_grad:
                    value.backward()
                if optimizer is not None:
                    optimizer.step()
        debugger.close()
        return folder

    return run


@pytest.fixture
def diagnose(record):
    """Compare a model, after `change` has had its way with a copy, with the model as it is."""

    def run(model, batch, change, exact=False, **options):
        target = copy.deepcopy(model)
        target = change(target) or target
        dtype = next(target.parameters()).dtype
        cast = batch.to(dtype) if batch.is_floating_point() else batch
        return compare(record(target, cast, **options), record(model, batch, **options), exact=exact)

    return run


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
