"""The operator check fails a small fault that has a direction, and clears only what it has judged."""

import json
import shutil

import pytest
import torch
from torch.nn import functional as F

from msprobe.pytorch import PrecisionDebugger
from msprobe_core.check.calls.cases import cases_of
from msprobe_core.check.criteria.call_check import judge
from msprobe_core.check.output.result_files import new_result_path, number_cell
from msprobe_core.check.reference.lookup import References
from msprobe_core.cli import main
from msprobe_core.dump.reader import read_dump
from msprobe_core.plugins import Plugins
from tests.check.conftest import rows_of

OPS = {
    "silu": lambda x: F.silu(x),
    "gelu": lambda x: F.gelu(x),
    "tanh": lambda x: torch.tanh(x),
    "exp": lambda x: torch.exp(x),
    "softmax": lambda x: F.softmax(x, -1),
    "layer_norm": lambda x: F.layer_norm(x, x.shape[-1:]),
}


def record(folder, program, task="tensor"):
    torch.manual_seed(0)
    debugger = PrecisionDebugger(task=task, level="L1", dump_path=folder)
    debugger.start()
    program()
    debugger.close()
    return folder / "step0" / "rank0"


@pytest.fixture(scope="module")
def references():
    return References(Plugins())


@pytest.fixture
def verdict_with(tmp_path, references):
    """Judge a call whose saved output, or gradient, is `change` of the exact one, rounded once."""

    def run(op, x, change, phase="forward"):
        incoming = torch.randn(x.shape, generator=torch.Generator().manual_seed(1)).to(x.dtype)
        given, wide = x.clone().requires_grad_(), x.double().requires_grad_()
        folder = record(tmp_path / "dump", lambda: op(given).backward(incoming))
        (output := op(wide)).backward(incoming.double())
        (file,) = folder.glob(f"*/*.{phase}.output.0.pt")
        file.unlink()
        torch.save(change(output.detach() if phase == "forward" else wide.grad).to(x.dtype), file)
        (case,) = cases_of(read_dump(folder / "dump.json"))
        return judge(case, references, "rounding", tmp_path / "evidence")

    return run


@pytest.mark.parametrize("phase", ["forward", "backward"])
@pytest.mark.parametrize(("dtype", "error"), [(torch.bfloat16, 0.02), (torch.bfloat16, -0.02), (torch.half, 0.0025)])
@pytest.mark.parametrize("op", OPS)
def test_five_roundings_in_one_direction_fail(verdict_with, op, dtype, error, phase):
    x = torch.randn(8, 64, generator=torch.Generator().manual_seed(0)).to(dtype)
    assert getattr(verdict_with(OPS[op], x, lambda exact: exact * (1 + error), phase), phase) == "error"


def truncated(exact):
    return (exact.float().view(torch.int32) & -65536).view(torch.float32)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("shape", [(1,), (7,), (8, 64), (300, 300)])
def test_kernels_that_truncate_or_round_each_step_pass(verdict_with, shape, seed):
    x = (seed + 1) * torch.randn(shape, generator=torch.Generator().manual_seed(seed)).bfloat16()
    for given in (x, torch.full_like(x, x.flatten()[0].item())):
        for change in (truncated, lambda _, x=given: x / (1 + (-x).exp())):
            assert verdict_with(OPS["silu"], given, change).forward == "pass"


def awkward():
    x = torch.randn(2, 2, 8, 16, requires_grad=True)
    F.scaled_dot_product_attention(x, x, x, dropout_p=0.1).topk(5, sorted=False).values.square().sum().backward()
    torch.empty(4, 3).index_copy_(0, torch.tensor([2]), torch.ones(1, 3))
    torch.empty(64).uniform_()
    bool(x.sum() > 0)


def test_awkward_healthy_calls_leave_no_doubt(tmp_path, capsys):
    for rank, task in enumerate(("tensor", "statistics")):
        shutil.copytree(record(tmp_path / task, awkward, task), tmp_path / f"dump/step0/rank{rank}")
    command = ["acc_check", "-api_info", str(tmp_path / "dump"), "-o", str(tmp_path / "out"), "-n", "1", "--check"]
    assert main(command) == 0, capsys.readouterr().out
    for folder in tmp_path.glob("out/step0/rank*"):
        rows = rows_of(folder)
        assert rows["Functional.scaled_dot_product_attention.0"][:2] == rows["Tensor.topk.0"][:2] == ["pass", "pass"]
        assert rows["Tensor.index_copy_.0"][0] == "pass"

    (tmp_path / "dump/step0/rank0/dump.json").write_bytes((tmp_path / "dump/step0/rank1/dump.json").read_bytes())
    assert main([*command, "--resume"]) == 2
    assert "is from another dump" in capsys.readouterr().err


def test_a_replay_on_the_cpu_does_not_clear_an_accelerator(tmp_path, capsys):
    file = record(tmp_path / "dump", lambda: torch.ones(3).exp(), "statistics") / "dump.json"
    document = json.loads(file.read_text())
    document["environment"]["device"] = "npu:0"
    file.write_text(json.dumps(document | {"complete": False}))
    assert main(["acc_check", "-api_info", str(file), "-o", str(tmp_path), "-n", "1", "--check"]) == 1
    said = capsys.readouterr().out
    assert "inconclusive" in said and "npu:0 were not tested" in said and "the dump is incomplete" in said


def test_checks_in_one_second_get_a_file_each_and_keep_small_errors(tmp_path):
    assert new_result_path(tmp_path) != new_result_path(tmp_path)
    assert float(number_cell(3e-17)) == 3e-17
