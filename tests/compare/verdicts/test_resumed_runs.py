"""A run that was resumed from a checkpoint counts its steps from 0, and finds its place by its weights."""

import copy

import pytest
import torch
from torch.nn import functional as F
from torch.utils.data import DataLoader, DistributedSampler

from msprobe.pytorch import PrecisionDebugger
from tests.compare.verdicts.models import mlp
from tests.compare.verdicts.runs import DIVERGED, data, expect

SAMPLES, STEPS_IN_EPOCH, RESUMED_AT, END = data(16, 16), 4, 5, 8


def train(folder, checkpoint=None, restores_epoch=True, end=END, level="L0", **options):
    """Returns the checkpoint of step `RESUMED_AT`."""
    torch.manual_seed(0)
    model, saved = mlp(), None
    optimizer, sampler = torch.optim.Adam(model.parameters(), 0.01), DistributedSampler(SAMPLES, 1, 0)
    if checkpoint:
        model.load_state_dict(checkpoint["model"])
        optimizer.load_state_dict(checkpoint["optimizer"])
    debugger = PrecisionDebugger(dump_path=folder, level=level, model=model, **options)
    for step in range(RESUMED_AT if checkpoint else 0, end):
        if step == RESUMED_AT:
            saved = copy.deepcopy({"model": model.state_dict(), "optimizer": optimizer.state_dict()})
        sampler.set_epoch(step // STEPS_IN_EPOCH if restores_epoch else 0)
        x = list(DataLoader(SAMPLES, 4, sampler=sampler))[step % STEPS_IN_EPOCH]
        with debugger:
            F.mse_loss(model(x), x[:, :8]).backward()
            optimizer.step()
            optimizer.zero_grad()
    debugger.close()
    return saved


@pytest.mark.parametrize("level", ["L0", "L1"])
def test_a_correct_resume_is_identical_on_either_side(level):
    train("target", train("golden", level=level), level=level)
    result = expect(["identical"])
    assert [part.step for part in result.details.parts] == [0, 1, 2]
    assert "step 0 of the target is step 5 of the golden run" in result.details.notes[0]
    expect(["identical"], target="golden", golden="target")


@pytest.mark.parametrize("restores_epoch", [True, False])
def test_a_shuffle_that_restarts_where_no_number_is_shared(restores_epoch):
    train("target", train("golden", step=[5, 6]), restores_epoch, step=[0, 1])
    expect(["identical"] if restores_epoch else DIVERGED, says="input data")


def test_a_resumed_run_that_ends_early_is_not_clear():
    train("target", train("golden"), end=END - 1)
    assert "only the golden run has step 7" in expect(["inconclusive"]).details.doubts[0].message


def test_one_weight_that_was_loaded_wrongly():
    checkpoint = train("golden")
    checkpoint["model"]["fc2.weight"] *= 1.002
    train("target", checkpoint)
    expect(DIVERGED, at=["fc2"], says="1.002 times")


def test_a_checkpoint_in_bfloat16():
    checkpoint = train("golden")
    checkpoint["model"] = {name: weight.bfloat16() for name, weight in checkpoint["model"].items()}
    train("target", checkpoint)
    expect(DIVERGED, says="rounded to bfloat16")


def test_an_optimizer_that_begins_anew():
    checkpoint = train("golden")
    checkpoint["optimizer"]["state"] = {}
    train("target", checkpoint)
    assert expect(DIVERGED).causes[0].rule == "optimizer_state"
