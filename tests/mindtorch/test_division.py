import json
import os

import pytest

from tests.conftest import ROOT


@pytest.fixture
def verdict(python, tmp_path, unavailable):
    def run(*options):
        torch_python = os.environ.get("MSPROBE_TORCH_PYTHON") or unavailable("MSPROBE_TORCH_PYTHON is not set")
        python(ROOT / "examples" / "mindtorch_division" / "run.py", torch_python, "out", *options)
        return json.loads((tmp_path / "out" / "result" / "verdict.json").read_text())

    return run


def test_the_backward_pass_of_the_module_that_divides_is_blamed(verdict):
    cause = verdict()["causes"][0]
    assert (cause["module"], cause["phase"]) == ("attention", "backward")


def test_multiplying_leaves_no_cause(verdict):
    result = verdict("--multiply")
    assert result["verdict"] in ("close", "identical")
    assert result["causes"] == []
