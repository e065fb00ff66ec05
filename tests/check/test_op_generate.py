import json
import runpy
import sys

import numpy as np
import pytest
import torch

from msprobe.pytorch import PrecisionDebugger
from msprobe_core.cli import main
from msprobe_core.ops.valid_rows import count_valid_rows


@pytest.fixture
def generate(tmp_path):
    debugger, x = PrecisionDebugger(task="tensor", dump_path=tmp_path / "dump"), torch.randn(4, 8, requires_grad=True)
    weight = torch.randn(3, 8, requires_grad=True)
    with debugger:
        torch.nn.functional.linear(x, weight).square().sum().backward()
    debugger.close()

    def run(**config):
        config = {"dump_json_path": str(tmp_path / "dump"), "api_name": "Functional.linear.0", **config}
        (tmp_path / "op.json").write_text(json.dumps(config))
        return main(["-f", "pytorch", "op_generate", "-i", str(tmp_path / "op.json"), "-o", str(tmp_path / "out")])

    run.x = x.detach()
    return run


@pytest.mark.parametrize(("phase", "data", "checks"), [("forward", "real_data", 2), ("backward", "random_data", 4)])
def test_the_script_passes_a_right_kernel_and_fails_a_wrong_one(
    generate, tmp_path, monkeypatch, capsys, phase, data, checks
):
    assert generate(propagation=phase, data_mode=data, iter_times=2) == 0
    script, linear = tmp_path / f"out/Functional.linear.0.{phase}.py", torch.nn.functional.linear
    assert np.array_equal(np.load(script.with_suffix(".npz"))["input.0"], generate.x) == (data == "real_data")
    monkeypatch.setattr(sys, "argv", [str(script), "cpu"])
    for factor, status, word in ((1, 0, "correct:"), (1.001, 1, "WRONG:")):
        monkeypatch.setattr(torch.nn.functional, "linear", lambda *args, factor=factor: linear(*args) * factor)
        with pytest.raises(SystemExit) as end:
            runpy.run_path(str(script))
        assert end.value.code == status and capsys.readouterr().out.count(word) == checks


def test_mistakes_are_named(generate, tmp_path, capsys):
    assert generate(api_name="Functional.liner.0") == 2
    assert "Did you mean 'Functional.linear.0'" in capsys.readouterr().err
    assert generate(dump_json_path="", extract_api_path=str(tmp_path / "op.json")) == 2
    assert "was not written by" in capsys.readouterr().err
    (tmp_path / "mine.json").write_text("{}")
    assert generate(extract_api_path=str(tmp_path / "mine.json")) == 2
    assert "so that this file is kept" in capsys.readouterr().err and (tmp_path / "mine.json").read_text() == "{}"


@pytest.mark.parametrize(
    ("given", "rows"),
    [
        ({}, None),
        ({"group_list": [[0, 2], [3, 1]], "group_list_type": 2}, 3),
        ({"group_list": [1], "group_type": 2}, None),
    ],
)
def test_the_valid_rows_of_a_grouped_matmul(given, rows):
    assert count_valid_rows("npu_grouped_matmul", given.get) == rows
