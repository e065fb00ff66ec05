import sqlite3

import pytest
import torch

from msprobe.core.monitor.csv2db import CSV2DBConfig, csv2db
from msprobe.pytorch import PrecisionDebugger
from msprobe_core.cli import main

HOSTILE = "x'); DROP TABLE trend_data; --"
POINTS = """SELECT step, micro_step, norm FROM trend_data JOIN monitoring_targets USING (target_id)
    JOIN monitoring_metrics USING (metric_id) WHERE target_name = ? AND metric_name = ? ORDER BY step, micro_step"""


def convert(data, kind, *options):
    assert main(["data2db", "--db", str(data.parent / "db"), "--data", str(data), *options]) == 0
    return sqlite3.connect(data.parent / "db" / f"{kind}_data.trend.db").execute


def test_a_dump_by_micro_batch_or_by_step(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(1, 1), torch.nn.Tanh())
    debugger = PrecisionDebugger(dump_path=tmp_path / "dump", level="mix", model=model)
    for batches in ((1.0, 2.0), (3e20, float("nan"))):
        with debugger:
            for value in batches:
                model(torch.tensor([value])).sum().backward()
    debugger.close()
    query = convert(tmp_path / "dump", "dump")
    expected = [(0, 0, 1), (1, 0, 2), (2, 0, pytest.approx(3e20)), (3, 0, 1e9 + 2)]
    for name in ("Module.0.Linear.input.0", "Functional.linear.input.0"):
        assert query(POINTS, (name, "forward")).fetchall() == expected
    assert [row[:2] for row in query(POINTS, ("Module.1.Tanh.input.0", "backward"))] == [row[:2] for row in expected]
    assert query("SELECT min_step, max_step, forward FROM global_stats").fetchall() == [(0, 3, "norm,max,min,mean")]
    (tmp_path / "map.json").write_text(f'{{"0.Linear": "{HOSTILE}"}}')
    query = convert(tmp_path / "dump", "dump", "--micro_step", "false", "--mapping", str(tmp_path / "map.json"))
    places = [row[:2] for row in query(POINTS, (f"Module.{HOSTILE}.input.0", "forward"))]
    assert places == [(0, 0), (0, 1), (1, 0), (1, 1)]


@pytest.fixture
def monitored(tmp_path):
    folder = tmp_path / "out/Jan01_00-00-00-rank1-0"
    folder.mkdir(parents=True)
    lines = "".join(f"0,layers.3.{HOSTILE},{step},{micro},{step}.5,1\n" for step in (0, 7) for micro in (0, 1))
    (folder / "actv_0-9.csv").write_text(f"vpp_stage,name,step,micro_step,norm,{HOSTILE}\n{lines}")
    return folder.parent


def test_a_monitor(monitored):
    query = convert(monitored, "monitor")
    assert query(POINTS, (f"layers.3.{HOSTILE}", "actv")).fetchall() == [
        (0, 0, 0.5),
        (1, 0, 0.5),
        (14, 0, 7.5),
        (15, 0, 7.5),
    ]
    assert query("SELECT tag_name FROM monitoring_tags WHERE category = 'layer'").fetchall() == [("layers.3",)]


def test_csv2db(monitored):
    query = sqlite3.connect(csv2db(CSV2DBConfig(monitored, step_partition=5))).execute
    assert query("SELECT rank, step, target_id, norm FROM metric_1_step_5_9").fetchall() == [
        (1, 7, 1, 7.5),
        (1, 7, 2, 7.5),
    ]
    assert dict(query("SELECT * FROM global_stats")) == {
        "min_step": 0,
        "max_step": 7,
        "max_rank": 1,
        "step_partition_size": 5,
    }


def test_a_folder_without_statistics_leaves_no_database(tmp_path, capsys):
    assert main(["data2db", "--db", str(tmp_path), "--data", str(tmp_path), "--format", "monitor"]) == 2
    assert "holds no statistics" in capsys.readouterr().err and not list(tmp_path.iterdir())


def test_a_resumed_run_continues_the_earlier_one_and_a_new_run_replaces_it(tmp_path, caplog):
    def run(second, steps, value):
        folder = tmp_path / f"out/Jan01_00-00-0{second}-rank0-0"
        folder.mkdir(parents=True)
        lines = "".join(f"0,w,{step},{value}\n" for step in steps)
        (folder / "grad_reduced_0-9.csv").write_text(f"vpp_stage,name,step,norm\n{lines}")
        return [(step, norm) for step, _, norm in convert(folder.parent, "monitor")(POINTS, ("w", "grad_reduced"))]

    run(1, range(5), 1e-30)
    assert run(2, [2, 3], -4e12) == [(0, 1e-30), (1, 1e-30), (2, -4e12), (3, -4e12)]
    ((_, beside_the_mark_of_inf),) = run(3, [0], 1e9 + 1)
    assert 0 < 1e9 + 1 - beside_the_mark_of_inf < 1e-6
    assert caplog.text.count("leaving out the run") == 2
