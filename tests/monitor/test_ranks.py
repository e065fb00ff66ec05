import os
import subprocess
import sys
from pathlib import Path

import pytest

from msprobe_core.monitor.alerts.analysis import analyse
from tests.monitor.runs import table


def launch(script, folder, *args):
    """Run a script as two ranks that meet in a file. Returns what each logged."""
    here = Path(__file__).parent
    paths = os.pathsep.join(filter(None, [str(here.parent.parent), os.environ.get("PYTHONPATH")]))
    shared = os.environ | {"PYTHONPATH": paths, "GLOO_SOCKET_IFNAME": "lo", "WORLD_SIZE": "2"}
    command = [sys.executable, here / script, folder / "meeting", *args]
    logs = [folder / f"rank{rank}.log" for rank in range(2)]
    with logs[0].open("w") as first, logs[1].open("w") as second:
        ranks = [
            subprocess.Popen(command, cwd=folder, env=shared | {"RANK": str(rank)}, stderr=log)
            for rank, log in enumerate((first, second))
        ]
    try:
        statuses = [rank.wait(300) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    texts = [log.read_text() for log in logs]
    assert statuses == [0, 0], "\n".join(texts)
    return texts


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    launch("ranks.py", folder)
    return folder


def first(folder):
    return [(a.step, a.rank, a.name, a.kind) for a in analyse(folder).anomalies[:1]]


@pytest.mark.parametrize("name", ["healthy", "ddp", "fsdp", "shards"])
def test_healthy_runs_raise_nothing(runs, name):
    assert len(analyse(runs / name).folders) == 2
    assert first(runs / name) == []


@pytest.mark.parametrize("rank", [0, 1])
def test_the_rank_that_skips_its_all_reduce_is_named(runs, rank):
    assert first(runs / f"skip{rank}") == [(3, rank, "2.weight", "replicas")]


def test_parted_replicas_are_logged_while_the_job_runs(runs):
    log = (runs / "rank1.log").read_text()
    assert log.count("differs from its replica") == 2
    assert "lost" not in log


def test_a_spike_is_traced_to_its_rank_although_it_reaches_both(runs):
    assert first(runs / "spike") == [(3, 1, "module.2.output", "actv_grad")]
    assert {anomaly.rank for anomaly in analyse(runs / "spike").anomalies} == {0, 1}
    assert table(runs / "spike", "grad_reduced", 0) and not table(runs / "spike", "grad_reduced", 1)


def test_communication_is_sampled_on_both_sides(runs):
    sent, own, reduced = (table(runs / "healthy", kind, 1) for kind in ("other", "grad_unreduced", "grad_reduced"))
    assert sent["all_reduce@2.pre_0", 1]["norm"] == own["2.weight", 1]["norm"]
    assert float(sent["all_reduce@2.post_0", 1]["norm"]) == pytest.approx(2 * float(reduced["2.weight", 1]["norm"]))
