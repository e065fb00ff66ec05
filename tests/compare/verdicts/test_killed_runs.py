"""Runs that end, or die, between two steps."""

import multiprocessing
import os
import signal
from pathlib import Path

import pytest
import torch

from msprobe.pytorch import PrecisionDebugger
from tests.compare.verdicts.models import mlp
from tests.compare.verdicts.runs import CLEAR, X, expect


def train(folder, count, selection=("0-3",), is_killed=True, batches=1):
    def job():
        torch.set_num_threads(1)
        torch.manual_seed(0)
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        debugger = PrecisionDebugger(dump_path=folder, level="mix", step=list(selection), model=model)
        for _ in range(count):
            with debugger:
                optimizer.zero_grad()
                for batch in X.chunk(batches):
                    model(batch).square().sum().backward()
                optimizer.step()
        if is_killed:
            os.kill(os.getpid(), signal.SIGKILL)
        debugger.close()

    process = multiprocessing.get_context("fork").Process(target=job)
    process.start()
    process.join()
    assert process.exitcode == (-signal.SIGKILL if is_killed else 0)


@pytest.mark.parametrize("batches", [1, 2])
@pytest.mark.parametrize("steps", [(4, 2), (2, 4), (2, 2)], ids=["golden", "target", "both"])
def test_a_run_killed_before_its_selected_steps_is_clear_only_in_those_that_it_reached(steps, batches):
    train("target", steps[0], batches=batches)
    train("golden", steps[1])
    doubt = expect(("inconclusive",)).doubts[0]
    assert doubt.reason == "unfinished_run"
    assert "before step 2" in doubt.message
    expect(CLEAR, steps="0-1")
    expect(CLEAR, target="target/step1", golden="golden/step1")


def test_runs_killed_between_two_selected_steps():
    train("target", 3, selection=(0, 7))
    train("golden", 3, selection=(0, 7))
    assert "before step 7" in expect(("inconclusive",)).doubts[0].message


def test_runs_killed_after_their_last_selected_step_are_whole():
    train("target", 5)
    train("golden", 4)
    expect(("identical",))


def test_programs_that_end_before_their_selected_steps_are_whole():
    train("target", 2, is_killed=False)
    train("golden", 2, is_killed=False)
    expect(("identical",))
    assert not list(Path().rglob(".unfinished"))


@pytest.mark.parametrize(("selection", "verdict"), [((), "inconclusive"), (("0-1",), "identical")])
def test_further_steps_of_the_target_need_a_selection_that_leaves_them_out(selection, verdict):
    train("target", 4, selection=(), is_killed=False)
    train("golden", 2, selection=selection, is_killed=False)
    expect((verdict,))
