"""Dumps that are not of the run in question, or not of all of it."""

import contextlib
from functools import partial
from pathlib import Path

import pytest
import torch

from msprobe import MsprobeError
from msprobe.pytorch import PrecisionDebugger
from tests.compare.verdicts.models import Apply, mlp
from tests.compare.verdicts.runs import (
    NO_ALARM,
    NOT_CLEAR,
    X,
    both,
    data,
    expect,
    forward,
    record,
    sgd_steps,
)


def expect_or_refusal(verdicts, **options):
    with contextlib.suppress(MsprobeError):
        expect(verdicts, **options)


def test_a_target_left_from_before_a_crash_under_msprobe_run(cli):
    forward(lambda _: mlp())
    Path("train.py").write_text("import a_module_that_the_port_lacks\n")
    cli("run", "-o", "target", "train.py", status=1)
    expect_or_refusal(NOT_CLEAR)


def test_a_target_left_from_before_a_debugger_that_never_started():
    forward(lambda _: mlp())
    PrecisionDebugger(dump_path="target", level="mix").close()
    expect_or_refusal(NOT_CLEAR)


def test_a_dump_compared_with_itself_proves_nothing():
    forward(lambda _: mlp())
    expect_or_refusal(("inconclusive",), target="./golden/")


def test_a_target_with_fewer_steps_is_clear_only_in_the_steps_that_the_user_chose():
    both(lambda folder, is_target: record(folder, model := mlp(), *sgd_steps(model, 2 if is_target else 4)))
    expect(("identical",), steps="0-1")
    expect_or_refusal(NOT_CLEAR)


def test_a_target_that_lacks_a_rank():
    def run(folder, is_target):
        model = mlp()
        for rank in range(1 if is_target else 2):
            record(folder, model, partial(model, data(8, 16, seed=rank)), rank_id=rank)

    both(run)
    assert len(list(Path("golden").glob("step0/rank*"))) == 2
    expect_or_refusal(NOT_CLEAR)


def test_a_forward_pass_that_raised_half_way():
    def fail(_):
        raise MemoryError

    def run(folder, is_target):
        model = mlp(norm=Apply(fail if is_target else torch.tanh))

        def step():
            with contextlib.suppress(MemoryError):
                return model(X)

        return record(folder, model, step)

    assert both(run)[1] is None
    expect_or_refusal(NOT_CLEAR)


@pytest.mark.parametrize("extra", [lambda model: model(torch.zeros(8, 16)), lambda _: None], ids=["warm_up", "empty"])
def test_a_first_step_that_changes_nothing_raises_no_alarm(extra):
    def run(folder, is_target):
        model = mlp()
        return record(folder, model, *[partial(extra, model)] * is_target, *sgd_steps(model, 3))

    assert torch.equal(*both(run))
    expect(NO_ALARM)
