import json
import math
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch import nn

from msprobe_core.cli import main
from msprobe_core.compare.combine.nonfinite import first_nonfinite
from msprobe_core.dump.reader import read_dump
from tests.compare.test_tolerances import sandwich

TWO_RANKS = """
import sys, torch, torch.distributed as dist
from msprobe.pytorch import PrecisionDebugger

dist.init_process_group("gloo", init_method=f"file://{sys.argv[1]}", rank=int(sys.argv[2]), world_size=2)
x = torch.ones(4) - 2 * dist.get_rank()
earlier = torch.log(x)
with PrecisionDebugger(dump_path="dump", level="L1"):
    x = MADE
    dist.all_reduce(x)
    torch.exp(x)
dist.barrier()
"""


def origins(folder):
    return [call.name for call in first_nonfinite(read_dump(folder / "step0" / "rank0" / "dump.json"))]


def test_masks_and_uninitialised_memory_are_not_overflows(record):
    def masked(x):
        mask = torch.zeros(32).masked_fill(torch.arange(32) > 5, -math.inf)
        return torch.empty_like(x).copy_((x + mask).softmax(-1))

    torch.use_deterministic_algorithms(True)  # which fills empty tensors with NaN
    try:
        assert origins(record(sandwich(masked), torch.randn(4, 32))) == []
    finally:
        torch.use_deterministic_algorithms(False)


def test_a_fully_masked_row_is_found_at_the_softmax(record):
    model = sandwich(lambda x: x.masked_fill(torch.ones(32, dtype=torch.bool), -math.inf).softmax(-1))
    assert origins(record(model, torch.randn(4, 32))) == ["Tensor.softmax.0.forward"]


def test_a_gradient_can_be_the_first(record):
    assert origins(record(sandwich(lambda x: x.relu().sqrt()), torch.randn(4, 32))) == ["Tensor.sqrt.0.backward"]


def test_a_weight_that_is_already_nan_is_named(record, cli):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    nn.init.constant_(model[1].bias, math.nan)
    done = cli("overflow_check", "-i", record(model, torch.randn(2, 4), level="L0"), "--check", status=1)
    assert "bias already holds NaN in 1 (forward, step 0, rank 0)" in done.stdout


@pytest.mark.parametrize(
    ("made", "first"),
    [("torch.log(x)", "Torch.log.0.forward"), ("earlier", "Distributed.all_reduce.0.forward")],
)
def test_nan_is_followed_back_through_an_all_reduce(tmp_path, python, cli, made, first):
    (tmp_path / "train.py").write_text(TWO_RANKS.replace("MADE", made))
    with ThreadPoolExecutor() as pool:
        list(
            pool.map(lambda rank: python("train.py", tmp_path / "meet", rank, env={"GLOO_SOCKET_IFNAME": "lo"}), (0, 1))
        )
    cli("overflow_check", "-i", "dump/step0", "-o", "out")
    (path,) = (tmp_path / "out").glob("*.json")
    found = {rank: [one["op_name"] for one in calls] for rank, calls in json.loads(path.read_text()).items()}
    assert found == {"rank_1": [first]}


@pytest.fixture
def nan_in_empty_memory():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("taken", [128, 160])
def test_the_unwritten_part_of_a_buffer_counts_only_if_it_is_used(record, nan_in_empty_memory, taken):
    """As in DeepSpeed, which fills a bucket through views and scales it with its padding."""
    older = torch.empty(500)

    def through_a_bucket(x):
        bucket = torch.empty(160)
        for half in range(2):
            bucket.narrow(0, 64 * half, 64).copy_(x.detach().view(2, -1)[half])
            older.narrow(0, 64 * half, 64).copy_(x.detach().view(2, -1)[half])
        total = torch.cat([bucket, torch.empty(3)]).div_(2)[:taken].sum()
        return x + torch.where(total.isinf(), torch.full_like(total, math.nan), total)

    assert bool(origins(record(sandwich(through_a_bucket), torch.randn(4, 32)))) == (taken > 128)


def test_an_input_with_nan_that_is_first_only_moved_is_found(record):
    earlier = torch.full((128,), math.nan)
    assert origins(record(sandwich(lambda x: x + earlier.view(4, 32)), torch.randn(4, 32))) == ["Tensor.view.0.forward"]


def test_a_dump_that_cannot_show_nan_is_no_all_clear(tmp_path, capsys):
    killed = Path(__file__).parent.parent / "data" / "format1" / "killed"
    for dump, status in ((killed, 1), (killed.with_name("pytorch_structure"), 1), (killed.with_name("pytorch_md5"), 0)):
        assert main(["overflow_check", "-i", str(dump), "-o", str(tmp_path), "--check"]) == status
        assert ("Inconclusive" in capsys.readouterr().out) == bool(status)
