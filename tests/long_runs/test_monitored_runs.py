import json

import pytest

from msprobe.pytorch import TrainerMon
from msprobe_core.cli import main
from tests.long_runs.runs import Run


@pytest.fixture
def monitored(tmp_path, monkeypatch):
    def monitor(name, reorders=False, changes=None, steps=12):
        monkeypatch.setenv("MONITOR_OUTPUT_DIR", str(tmp_path / name))
        config = {"xy_distribution": True, "wg_distribution": True, "ops": ["norm", "mean", "max"], "format": "csv"}
        (tmp_path / "config.json").write_text(json.dumps(config))
        run, monitor = Run(reorders), TrainerMon(str(tmp_path / "config.json"))
        monitor.set_monitor(run.model, optimizer=run.optimizer)
        for number in range(steps):
            run.step(number, (changes or {}).get(number))
        monitor.close()
        return str(tmp_path / name)

    return monitor


def test_two_monitored_runs(tmp_path, monitored):
    def verdict(target):
        status = main(["monitor", target, golden, "-o", str(tmp_path / "out"), "--check"])
        return status, json.loads((tmp_path / "out" / "verdict.json").read_text())

    golden = monitored("golden")
    status, healthy = verdict(monitored("healthy", reorders=True))
    assert (status, healthy["verdict"]) == (0, "close")
    assert verdict(golden)[1]["doubts"][0]["reason"] == "same_dump"
    status, short = verdict(monitored("short", steps=9))
    assert (status, [doubt["reason"] for doubt in short["doubts"]]) == (1, ["missing_steps"])
    status, faulty = verdict(monitored("faulty", True, {7: lambda run: setattr(run.model, "gain", 1.2)}))
    assert (status, faulty["causes"][0]["step"], faulty["causes"][0]["module"]) == (1, 7, "head")
    page = (tmp_path / "out" / "report.html").read_text()
    assert page.count("<path class=") == 2 and "Step 7" in page
