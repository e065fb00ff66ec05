"""`monitor --check` passes only a run that was monitored, can be read, and has no NaN or Inf."""

import json
import math
import shutil
from pathlib import Path

import pytest
import torch
from torch import nn

from msprobe_core.cli import main
from msprobe_core.monitor.alerts.analysis import analyse
from tests.monitor.runs import EVERYTHING, batch, mlp, train

PEER_RUN = Path(__file__).parent.parent / "data" / "monitor" / "golden"


def status(folder, *options):
    return main(["monitor", str(folder), "--check", *options])


def first(folder):
    return [(anomaly.step, anomaly.name, anomaly.kind) for anomaly in analyse(folder).anomalies[:1]]


def reasons(folder):
    return [doubt.reason for doubt in analyse(folder).doubts]


@pytest.fixture
def run(watch):
    """Four steps, of which the third has its batch multiplied by `factor`."""

    def start(config, factor=1.0):
        optimizer = torch.optim.SGD((model := mlp()).parameters(), 0.1)
        monitor = watch(config, model, optimizer)
        for step in range(4):
            optimizer.zero_grad()
            model(batch(step) * (factor if step == 2 else 1)).sum().backward()
            optimizer.step()
        monitor.close()

    return start


@pytest.mark.parametrize("factor", [math.nan, math.inf])
@pytest.mark.parametrize(
    ("config", "where"),
    [
        ({"xy_distribution": True, "wg_distribution": True}, (".input", "actv")),
        ({}, ("0.weight", "post_grad")),
        ({"format": "tensorboard", "param_distribution": True, "ops": ["zeros"]}, ("0.weight", "post_grad")),
        ({"wg_distribution": True, "checks": [], "targets": ["0.weight"]}, ("0.weight", "acc_grad")),
    ],
)
def test_nan_and_inf_fail_with_no_rule(run, out, config, where, factor):
    run(config)
    assert status(out) == 0
    run(config, factor)
    assert status(out) == status(out, "--no_page", "-s", "[3]") == 1 and first(out) == [(2, *where)]


def test_a_program_that_stops_at_its_first_nan(watch, out):
    optimizer = torch.optim.SGD((model := mlp()).parameters(), 0.1)
    monitor = watch({"xy_distribution": True}, model, optimizer)
    train(model, optimizer, 2)
    model[2].bias.data[0] = math.nan
    model(batch(0))
    monitor.close()
    assert first(out) == [(2, "2.output", "actv")]


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("config", [EVERYTHING | {"monitor_mbs_grad": True}, {"wg_distribution": True}])
@pytest.mark.parametrize("is_broken", [False, True])
def test_a_loss_scaler_may_skip_some_steps_but_not_all_from_then_on(watch, out, config, fused, is_broken):
    optimizer = torch.optim.Adam((model := mlp()).parameters(), fused=fused)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**24)
    monitor = watch(config, model, optimizer)
    for step in range(28):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = (model(batch(step)).float() - 1).square().mean()
        scaler.scale(loss * (math.nan if is_broken and step > 14 else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
    monitor.close()
    assert scaler.get_scale() < 2**20
    assert status(out, "--no_page") == int(is_broken)


def test_masks_empty_tensors_and_ratios_of_zero_moments_are_healthy(watch, out):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.softmax, self.idle = nn.Embedding(50, 4), nn.Softmax(-1), nn.Tanh()

        def forward(self, ids, masked):
            scores = self.table(ids)
            self.idle(scores[:0])
            return self.softmax(scores.masked_fill(torch.arange(4) < masked, -math.inf))

    for checks in ({}, {"checks": []}):
        optimizer = torch.optim.Adam((model := Model()).parameters())
        monitor = watch(EVERYTHING | {"ur_distribution": True, "ops": ["max", "mean"]} | checks, model, optimizer)
        for step in range(3):
            model(torch.arange(5), masked=step).square().sum().backward()
            optimizer.step()
        monitor.close()
        assert status(out, "--no_page") == 0


@pytest.mark.parametrize("config", [{"start_step": 9}, {"collect_times": 0}, {"targets": ["absent"]}, {"checks": []}])
def test_a_run_in_which_nothing_was_monitored(run, out, capsys, config):
    run({"wg_distribution": True})
    run(config)
    assert status(out) == 1 and reasons(out) == ["nothing_monitored"]
    assert "No anomaly" not in capsys.readouterr().out + (out / "monitor.html").read_text()


def test_a_dynamic_monitor_that_is_never_switched_on(run, out, monkeypatch):
    run({})
    monkeypatch.setenv("DYNAMIC_MONITOR", "true")
    run({})
    assert reasons(out) == ["nothing_monitored"]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("grad_reduced_1-1.csv", "garbage\n"),
        ("grad_reduced_1-1.csv", ""),
        ("run.json", "{"),
        ("anomaly.json", '{\n "0:0.weight'),
        ("replicas.jsonl", "garbage\n"),
    ],
)
def test_a_damaged_file(run, out, name, text):
    run({"wg_distribution": True})
    (next(out.glob("*-rank0-*")) / name).write_text(text)
    assert status(out) == status(out, "--no_page") == 1 and reasons(out) == ["unreadable"]


def test_steps_that_were_not_monitored(run, out):
    run({"wg_distribution": True, "step_interval": 2})
    assert [status(out, "--no_page", "-s", steps) for steps in ("[2]", "[1]", "[90]")] == [0, 1, 1]


def test_a_rank_that_died_is_not_replaced_by_that_of_an_earlier_run(run, out):
    run({"wg_distribution": True})
    (folder,) = out.iterdir()
    manifest = json.loads((folder / "run.json").read_text())
    manifest["watched"]["ranks"] = [0, 1]
    for rank, started in ((0, 100), (1, 101), (0, 200)):
        copy = shutil.copytree(folder, out / f"two/Jan01_00-00-00-rank{rank}-{started}")
        (copy / "run.json").write_text(json.dumps(manifest | {"started": started}))
        assert reasons(out / "two") == ([] if rank else ["missing_ranks"])
    assert reasons(copy) == []


def test_the_files_of_mindstudio_probe_are_read_for_nan(tmp_path):
    folder = shutil.copytree(PEER_RUN, tmp_path / "run")
    assert status(folder, "--no_page") == 0
    next(folder.glob("*/grad_reduced_*.csv")).write_text("vpp_stage,name,step,norm\n0,fc.weight,1,\n")
    assert first(folder) == [(1, "fc.weight", "post_grad")]
