import json
import math
import shutil
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

from msprobe.pytorch.monitor.csv2tb import csv2tensorboard_by_step
from msprobe_core.cli import main
from msprobe_core.io.cells import printable
from msprobe_core.monitor.output import trends
from msprobe_core.monitor.output.folders import find_folders
from tests.monitor.runs import ALERTING, mlp, table, train
from tests.report.browser import barriers, chromium, open_page  # noqa: F401

PEER_RUN = Path(__file__).parent.parent / "data" / "monitor" / "golden"
HOSTILE = "<img src=x onerror=alert(1)>\x1b[2J"


def scalars(folder):
    events = EventAccumulator(str(folder)).Reload()
    return {tag: {event.step: event.value for event in events.Scalars(tag)} for tag in events.Tags()["scalars"]}


@pytest.fixture
def spiked(watch, out):
    """Twelve steps, with a spike in the eighth and a NaN in the last."""

    def each_step(step):
        scale[0] = {7: 1000, 11: math.nan}.get(step, 1)

    model, scale = nn.Sequential(), [1]
    model.add_module(HOSTILE, mlp())
    optimizer = torch.optim.Adam(model.parameters())
    model[0][2].weight.register_hook(lambda gradient: gradient * scale[0])
    watch(ALERTING, model, optimizer)
    train(model, optimizer, 12, each_step=each_step)
    return out


def test_the_command_lists_the_cause_first(cli, spiked):
    text = cli("monitor", spiked, "--check", "-k", 1, status=1).stdout
    assert text.startswith("It first went wrong at step 7 on rank 0, in <img") and "\x1b" not in text
    assert all("\\x1b[2J" in file.read_text() and "\x1b" not in file.read_text() for file in spiked.rglob("grad_*.csv"))
    (first,) = json.loads((spiked / "anomaly_analyse.json").read_text()).values()
    assert first["tag_name"] == f"0:{HOSTILE}.2.weight/rank0/acc_grad"


def test_the_peers_entry_point_needs_only_the_anomaly_files(python, spiked, tmp_path):
    shutil.copytree(spiked / "anomaly_detected", tmp_path / "copied")
    python("-m", "msprobe.core.monitor.anomaly_processor", "-d", "copied", "-o", "result", "-k", 2, "-s", "[11]")
    found = json.loads((tmp_path / "result/anomaly_analyse.json").read_text())
    assert [anomaly["step"] for anomaly in found.values()] == [11, 11]


def test_only_the_latest_run_is_judged(watch, spiked, capsys):
    watch({}, model := mlp(), optimizer := torch.optim.SGD(model.parameters()))
    train(model, optimizer, 1)
    assert main(["monitor", str(spiked), "--check"]) == 0
    assert "No alert rule was set" in capsys.readouterr().out


def test_the_page_shows_the_trend_of_the_chosen_anomaly(spiked, open_page):  # noqa: F811
    assert main(["monitor", str(spiked)]) == 0
    page = open_page(spiked / "monitor.html")
    assert "step 7 on rank 0" in page.inner_text("h1")
    page.wait_for_selector(".row.chosen.marked")
    assert page.text_content("#chosen") == printable(f"{HOSTILE}.2.weight")
    strip = page.locator(".row.chosen canvas")
    strip.hover(position={"x": strip.bounding_box()["width"] * 7.5 / 12, "y": 5})
    expected = float(table(spiked, "grad_unreduced")[printable(f"{HOSTILE}.2.weight"), 7]["norm"])
    assert page.inner_text("#readout") == f"step 7: {expected:.4g}"
    page.locator("#anomalies tbody tr").nth(1).click()
    assert page.input_value("#table") == "grad_reduced"
    page.fill("#filter", "bias")
    assert page.locator(".row").count() == 3


def test_the_pages_address_keeps_the_chosen_layer(spiked, open_page):  # noqa: F811
    assert main(["monitor", str(spiked)]) == 0
    page = open_page(spiked / "monitor.html")

    def shows(name, data, search):
        page.wait_for_function(
            "([name, data, search]) => chosen.textContent.endsWith(name) && table.value === data"
            " && filter.value === search",
            arg=[name, data, search],
        )

    shows(".2.weight", "grad_unreduced", "")
    assert barriers(page) == []
    page.select_option("#table", "grad_reduced")
    page.fill("#filter", "bias")
    page.click(".row:has-text('.4.bias')")
    page.reload()
    shows(".4.bias", "grad_reduced", "bias")
    page.evaluate("history.go(-3)")
    shows(".2.weight", "grad_unreduced", "")
    page.go_forward()
    shows(".2.weight", "grad_reduced", "")


def test_a_long_run_keeps_its_spikes_in_few_columns(tmp_path):
    folder = tmp_path / "Jan01_00-00-00-rank0-0"
    folder.mkdir()
    lines = "".join(f"0,w,{step},{-9 if step == 4321 else 1}\n" for step in range(10_000))
    (folder / "grad_reduced_0-99999.csv").write_text(f"vpp_stage,name,step,mean\n{lines}")
    found = trends.read_trends(find_folders(tmp_path))
    series = found.tables[0]["grad_reduced"]["mean"]["w"]
    assert len(series) <= 2400 and series[4321 // found.stride] == -9 == min(series)


def test_tensorboard_reads_the_live_events(watch, out):
    watch(
        {"format": "tensorboard", "param_distribution": True},
        model := mlp(),
        optimizer := torch.optim.SGD(model.parameters()),
    )
    train(model, optimizer, 3)
    curve = scalars(next(out.glob("*-rank0-*")))["0:4.bias/rank0/param_updated_norm"]
    assert list(curve) == [0, 1, 2] and curve[2] == pytest.approx(model[4].bias.norm().item())


def test_tensorboard_reads_the_peers_converted_files(cli, tmp_path):
    cli("csv2tensorboard", PEER_RUN, "-o", "events", "--process_num", 2)
    assert len(list(tmp_path.glob("events/rank0/*"))) == 8
    assert scalars(tmp_path / "events/rank0/actv")["vp0:fc.output:micro0/norm"][1] == pytest.approx(0.69916496)
    output = csv2tensorboard_by_step(PEER_RUN, "Dec25_10-49-02", "Dec25_10-49-02", 1, ["exp_avg"], tmp_path / "one")
    assert scalars(output / "rank0/exp_avg")["vp0:fc.bias/max"] == {1: pytest.approx(0.04298425)}


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["monitor", "absent"], "is not a folder"),
        (["monitor", "."], "holds no output"),
        (["monitor", ".", "-s", "[x]"], "whole numbers"),
        (["monitor", ".", "-k", "0"], "at least 1"),
        (["csv2tensorboard", str(PEER_RUN), "--data_type_list", "actv_grads"], "Did you mean 'actv_grad'"),
        (["csv2tensorboard", str(PEER_RUN), "--time_start", "Dec26_00-00-00"], "no CSV files"),
    ],
)
def test_bad_arguments_are_explained(arguments, words, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(arguments) == 2
    assert words in capsys.readouterr().err
