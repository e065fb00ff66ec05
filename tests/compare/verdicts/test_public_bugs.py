from contextlib import contextmanager
from importlib import import_module

import pytest
import torch

from tests.compare.verdicts.public_bugs import CASES
from tests.compare.verdicts.runs import CLEAR, DIVERGED, expect


def play(case, run, folder):
    backend = import_module("msprobe.pytorch" if run == "golden" else f"msprobe.{case.framework}")
    debugger = backend.PrecisionDebugger(dump_path=folder, level="mix")

    @contextmanager
    def record(model):
        debugger.start(model)
        yield
        debugger.stop()
        debugger.step()

    torch.manual_seed(0)
    try:
        case.play(run, record)
    finally:
        debugger.close()
    return folder


@pytest.fixture(scope="module", params=CASES)
def case(request):
    return CASES[request.param]


@pytest.fixture(scope="module")
def golden(case, tmp_path_factory):
    return play(case, "golden", tmp_path_factory.mktemp("golden"))


def test_the_bug_is_named_with_a_useful_reason(case, golden):
    expect(DIVERGED, at=case.modules, says=case.reason, target=play(case, "bug", "target"), golden=golden)


def test_its_healthy_twin_is_clear(case, golden):
    expect(CLEAR, target=play(case, "twin", "target"), golden=golden)
