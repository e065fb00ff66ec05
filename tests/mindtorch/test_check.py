"""The operator check of MindTorch's calls, whose references come from a real PyTorch in another interpreter."""

import os

import msadapter  # noqa: F401
import numpy as np
import torch

from msprobe.mindspore import PrecisionDebugger
from tests.check.conftest import failing, rows_of


def record(task, folder):
    generator = np.random.default_rng(0)
    x = torch.tensor(generator.normal(size=(4, 16)).astype(np.float32))
    model = torch.nn.Sequential(
        torch.nn.Linear(16, 16), torch.nn.LayerNorm(16), torch.nn.GELU(), torch.nn.Linear(16, 4)
    )
    debugger = PrecisionDebugger(task=task, level="L1", dump_path=folder)
    debugger.start(model)
    y = model(x)
    torch.nn.functional.softmax(torch.matmul(y, y.transpose(0, 1)) * 0.5, dim=-1).pow(2).sum().backward()
    debugger.close()


def test_recorded_and_replayed_calls_are_judged_by_real_pytorch(tmp_path, cli, unavailable):
    if not os.environ.get("MSPROBE_TORCH_PYTHON"):
        unavailable("MSPROBE_TORCH_PYTHON does not name a Python that has PyTorch")
    record("tensor", tmp_path / "dump")
    record("statistics", tmp_path / "statistics")
    (tmp_path / "statistics" / "step0").rename(tmp_path / "dump" / "step1")
    spoilt = tmp_path / "dump/step0/rank0/dump_tensor_data/Tensor.sum.0.forward.output.0.npy"
    np.save(spoilt, np.load(spoilt) * np.float32(1.001))
    cli("acc_check", "-api_info", "dump", "-o", "out", "-n", "1")
    recorded, replayed = (rows_of(tmp_path / "out" / f"step{step}" / "rank0") for step in (0, 1))
    assert (list(failing(recorded)), list(failing(replayed))) == (["Tensor.sum.0"], [])
    for rows in (recorded, replayed):
        assert rows["Functional.linear.1"][:2] == rows["Torch.matmul.0"][:2] == ["pass", "pass"]
        assert not [name for name, row in rows.items() if "SKIP" in row]


def test_without_real_pytorch_the_message_says_what_to_set(tmp_path, cli):
    record("tensor", tmp_path / "dump")
    assert (
        "MSPROBE_TORCH_PYTHON"
        in cli("acc_check", "-api_info", "dump", env={"MSPROBE_TORCH_PYTHON": ""}, status=2).stderr
    )
