"""Nothing fails in a dump of sound kernels, whoever recorded it."""

import json
import shutil

import numpy as np
import pytest
import torch

from tests.check import pytorch_ops
from tests.check.conftest import failing, rows_of


def statuses(folder):
    return {name: tuple(row[:2]) for name, row in rows_of(folder).items()}


@pytest.fixture(scope="module")
def dumps(tmp_path_factory):
    folder = tmp_path_factory.mktemp("healthy")
    pytorch_ops.record(folder)
    return folder


def test_awkward_calls_pass_as_recorded_and_on_made_up_inputs(dumps, cli, tmp_path):
    for step in (0, 1):
        for rank, task in enumerate(("tensor", "statistics")):
            shutil.copytree(dumps / task / f"step{step}" / "rank0", tmp_path / "dump" / f"step{step}" / f"rank{rank}")
    cli("acc_check", "-api_info", "dump", "-o", "out", "-n", "1")
    folders = list(tmp_path.glob("out/step*/rank*"))
    assert len(folders) == 4
    for folder in folders:
        rows = rows_of(folder)
        assert {name: row for name, row in rows.items() if row[0] != "pass" or row[1] == "error"} == {}
        for name in ("Functional.dropout.0", "Functional.relu.0", "Functional.linear.0", "Tensor.chunk.0"):
            assert rows[name][1] == "pass"


def test_the_peers_dumps_are_judged_forward_and_backward(peer_samples, cli, tmp_path):
    samples = ["1.2.2/torch_tensor_mix", "8.3.2/torch_tensor_mix", "26.2.0/torch_tensor_mix"]
    samples += ["26.2.0/torch_statistics_L1", "26.2.0/torch_tensor_mix", "26.2.0/mindspore_tensor_mix"]
    for rank, sample in enumerate(samples):
        shutil.copytree(
            next((peer_samples / sample).glob("target/step0/*")), tmp_path / "dump" / "step0" / f"rank{rank}"
        )
    spoilt = tmp_path / "dump/step0/rank4/dump_tensor_data/Functional.linear.0.backward.output.2.pt"
    torch.save(torch.load(spoilt) * 1.01, spoilt)
    cli("acc_check", "-api_info", "dump", "-o", "out", "-n", "1")
    found = [statuses(tmp_path / "out" / "step0" / f"rank{rank}") for rank in range(len(samples))]
    for rows in found[:4]:
        assert not failing(rows)
        assert {rows[f"Functional.{op}.0"] for op in ("conv2d", "layer_norm", "linear", "mse_loss")} == {
            ("pass", "pass")
        }
    assert failing(found[4]) == {"Functional.linear.0": ("pass", "error")}
    assert not failing(found[5])
    assert found[5]["Primitive.bias_add.BiasAdd.0"] == found[5]["Functional.mse_loss.0"] == ("pass", "pass")


def test_run_overflow_check_tells_the_maker_of_an_inf_from_its_heir(dumps, cli):
    first, second, total = cli("run_overflow_check", "-api_info", dumps / "overflow").stdout.splitlines()
    assert "Tensor.exp.0: overflows on the CPU too" in first
    assert "passes on the NaN or Inf that it is given" in second
    assert "2, replayed on cpu" in total


def test_mindspore_offline_replayed_online_and_perturbed(python, cli, tmp_path):
    (tmp_path / "shared").mkdir()
    configs = {
        "dump/tensor": {"task": "tensor"},
        "dump/statistics": {"task": "statistics"},
        "online": {"task": "tensor", "tensor": {"online_run_ut": True, "nfs_path": "shared"}},
        **{
            stage: {"task": "free_benchmark", "free_benchmark": {"pert_mode": "change_value", "fuzz_stage": stage}}
            for stage in ("forward", "backward")
        },
    }
    for number, (path, config) in enumerate(configs.items()):
        (tmp_path / f"{number}.json").write_text(json.dumps({**config, "dump_path": path, "level": "L1"}))
    job = python("-m", "tests.check.mindspore_ops", *(f"{number}.json" for number in range(len(configs))))
    assert "Could not be run again" not in job.stderr
    for stage in ("forward", "backward"):
        assert f"Mint.matmul.0.{stage}" in (tmp_path / stage / "free_benchmark.csv").read_text()

    (tmp_path / "dump/statistics/step0").rename(tmp_path / "dump/tensor/step1")
    copy = shutil.copytree(tmp_path / "dump/tensor/step0", tmp_path / "dump/tensor/step2")
    spoilt = max(copy.glob("*/*/Primitive.Conv2D.0.backward.output.*"))
    np.save(spoilt, np.load(spoilt) * np.float32(1.01))
    cli("acc_check", "-api_info", "dump/tensor", "-o", "out", "-n", "1")
    (tmp_path / "checker.json").write_text('{"acc_check": {"is_online": true, "nfs_path": "shared"}}')
    cli("acc_check", "-config", "checker.json", "-o", "live")
    for folder in ("out/step0/rank0", "out/step1/rank0"):
        rows = rows_of(tmp_path / folder)
        assert {name: row for name, row in rows.items() if row[0] != "pass" or row[1] not in ("pass", "N/A")} == {}
        assert rows["Primitive.Conv2D.0"][1] == rows["Mint.matmul.0"][1] == "pass"
    assert rows_of(tmp_path / "live") == rows_of(tmp_path / "out/step0/rank0")
    assert failing(rows_of(tmp_path / "out/step2/rank0")) == {"Primitive.Conv2D.0": ["pass", "error"]}
    (script,) = tmp_path.glob("out/step2/rank0/*/*/reproduce.py")
    assert "correct: the error is" in python(script).stdout  # the record was spoilt, and the kernel is sound
