"""Checks of summaries on the npu test double. They are run by on_npu_double.py."""

import io
import logging
import math
from contextlib import redirect_stdout
from pathlib import Path
from unittest import TestCase

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from torch import nn

from msprobe.pytorch import PrecisionDebugger
from msprobe_core.cli import main
from msprobe_core.dump.reader import read_dump
from msprobe_core.numerics import fingerprint
from msprobe_core.numerics.masks import has_finite_fills
from msprobe_core.numerics.row_sketch import RESOLUTION, RowSketch
from msprobe_core.numerics.summary import Detail, summarise
from msprobe_core.record.values import readings
from msprobe_torch.accelerator import reductions
from msprobe_torch.accelerator.summaries import DeviceSummaries
from msprobe_torch.values.tensors import TorchTensors
from tests.numerics.arrays import arrays
from tests.pytorch import npu_double

SUMMARIES = DeviceSummaries()


def dump(name):
    return read_dump(Path(name, "step0/rank0/dump.json"))


def assert_device_agrees(host):
    """On the double, which sums in float32, and by the same code in float64 as on a GPU."""
    expected = summarise(TorchTensors().to_numpy(host), Detail.ROWS)
    for tensor in (npu_double.NpuTensor(host), host):
        found, plain = SUMMARIES.fetch([SUMMARIES.begin(tensor, detail) for detail in (Detail.ROWS, Detail.VALUES)])
        assert found[:8] == plain[:8] and plain.sketch is None
        assert (*found[:2], *found[4:7], found.values) == (*expected[:2], *expected[4:7], expected.values)
        assert found[2:4] == pytest.approx(expected[2:4], rel=1e-6, abs=1e-6 * expected.norm / math.sqrt(host.numel()))
        gap = fingerprint.distance(found.fingerprint, found.norm, expected.fingerprint, expected.norm)
        assert gap <= 1e-6 * expected.norm
        if found.sketch is None:
            assert expected.sketch is None or has_finite_fills(found.max, found.min) or not found.norm
        else:
            ours, theirs = (RowSketch.from_stored(summary.sketch, host.shape) for summary in (found, expected))
            assert np.all(ours.distances(theirs) <= RESOLUTION * theirs.norms)


@settings(max_examples=30, deadline=None, derandomize=True, database=None)
@given(arrays(["float16", "float32", "float64", "int8", "int32", "bool"]))
def check_device_summaries_are_the_hosts(array):
    assert_device_agrees(torch.from_numpy(array.copy(order="K")))


def check_device_summaries_of_hard_values_in_many_pieces():
    torch.manual_seed(0)
    noise = torch.randn(3, 40, 150)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reductions, "PIECE", 5000)
        patch.setattr(reductions, "_SIGNS_AT_ONCE", 32)
        patch.setitem(globals(), "SUMMARIES", DeviceSummaries())
        for host in (
            noise * torch.logspace(-30, 33, 40)[:, None],
            noise.double() * 1e290,
            noise.double() * 1e-290,
            noise.bfloat16().permute(2, 0, 1),
            noise.view(2, -1),
            noise[0, :, :1].expand(3, 40, 150),
            noise.masked_fill(noise > 0, torch.finfo().min),
            noise.masked_fill(noise > -1, -math.inf),
            noise.log() / noise.round(),
            noise * 0,
            noise * math.nan,
            torch.randint(-9, 9, (300, 300)),
        ):
            assert_device_agrees(host)


def check_a_piece_takes_twelve_operations_and_bounded_memory():
    def count(host):
        tensor = npu_double.NpuTensor(host)
        SUMMARIES.begin(tensor, Detail.ROWS)  # sends the constants
        npu_double.operations.clear(), npu_double.syncs.clear()
        SUMMARIES.begin(tensor, Detail.ROWS)
        assert not npu_double.syncs
        return len(npu_double.operations), max(size for _, size in npu_double.operations)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reductions, "PIECE", 1 << 14)
        row, most = torch.randn(1, 128), 8 * 4 << 14
        assert count(row) == (1, 512)
        assert count(torch.randn(128, 128).bfloat16().T) == (12, most)
        assert count(row.expand(16, 128, 128)) == (12 * 16, most)
        assert count(torch.randn(1 << 17)[::2]) == (12 * 4, most)


def check_an_npu_is_not_asked_for_float64_though_it_passes_for_cuda():
    tensor = torch.randn(100, 100).to("npu")
    assert tensor.is_cuda and {result.dtype for result in SUMMARIES.begin(tensor).results} == {torch.float32}


def check_only_the_streams_with_summaries_are_waited_for():
    model, x = nn.Identity(), torch.randn(100, 100).to("npu")
    npu_double.waits.clear()
    with PrecisionDebugger(dump_path="streams", level="L0", model=model):
        for npu_double.state.stream in ("side", "default"):
            model(x)
    assert npu_double.waits == ["side", "default"]


def check_summaries_are_fetched_before_they_fill_the_device():
    model, x = nn.Identity(), torch.randn(100, 100).to("npu")
    npu_double.syncs.clear()
    with pytest.MonkeyPatch.context() as patch, PrecisionDebugger(dump_path="large", level="L0", model=model):
        patch.setattr(readings, "_MOST_PENDING_BYTES", 30_000)
        for _ in range(4):
            model(x)
        assert len(npu_double.syncs) == 2


def check_nothing_is_read_or_fetched_during_a_capture():
    model, x = nn.Identity(), torch.randn(100, 100).to("npu")
    for task in ("statistics", "tensor"):
        debugger = PrecisionDebugger(dump_path=f"capture-{task}", task=task, level="L0", model=model)
        with TestCase().assertLogs("msprobe", logging.WARNING) as logs, pytest.MonkeyPatch.context() as patch, debugger:
            model(x)
            patch.setattr(readings, "_LONGEST_LAG", 0)
            npu_double.operations.clear(), npu_double.waits.clear()
            npu_double.state.capturing = True
            model(x), model(x)
            npu_double.state.capturing = False
            assert npu_double.operations == npu_double.waits == []
        (message,) = logs.output
        recorded = dump(f"capture-{task}")
        assert "Run eagerly" in message and "graph is being captured" in recorded.problems[0]
        assert recorded.calls[0].leaves[0].norm == pytest.approx(x.host.norm())


def check_doctor_finds_the_device_healthy():
    with redirect_stdout(io.StringIO()) as shown:
        assert main(["doctor", "--device"]) == 0
    assert "pytorch on npu" in shown.getvalue() and shown.getvalue().count("\n  ok ") == 5


def check_a_tensor_in_nz_format_is_read_in_its_logical_order():
    for rows in (4, 100):
        host = torch.randn(rows, 64)
        tiled = npu_double.torch_npu.npu_format_cast(host.to("npu"), npu_double.NZ)
        assert not torch.equal(tiled.host, host)
        found, expected = SUMMARIES.fetch([SUMMARIES.begin(tiled), SUMMARIES.begin(host.to("npu"))])
        assert found == expected and tiled.format == npu_double.NZ
