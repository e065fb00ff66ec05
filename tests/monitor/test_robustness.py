import gc
import json
import os
import resource
import signal
from collections import Counter

import pytest
import torch
from torch import nn

from msprobe import MsprobeError
from msprobe_core.monitor.alerts.analysis import analyse
from msprobe_core.monitor.alerts.anomalies import Anomaly, append_anomalies, read_anomalies
from msprobe_core.monitor.config import ConfigFile
from msprobe_core.monitor.output.tables import read_rows
from tests.monitor.runs import ALERTING, EVERYTHING, mlp, steps_in, table, train


@pytest.fixture
def pair():
    model = mlp()
    return model, torch.optim.SGD(model.parameters(), lr=0.1)


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"wg_distributon": True}, "Did you mean 'wg_distribution'"),
        ({"step_interval": 0}, "step_interval"),
        ({"format": "cvs"}, "Did you mean 'csv'"),
        ({"forward_only": True, "backward_only": True}, "exclude each other"),
        ({"l2_targets": {"linear": []}}, "linear_hook"),
        ({"append_output": ["today", "now"]}, "such as Dec03"),
        ({"alert": {"rules": [{"rule_name": "AnomalyNaan"}]}}, "Did you mean 'AnomalyNan'"),
        ({"alert": {"rules": [{"rule_name": "AnomalyTurbulence"}]}}, "threshold"),
        ({"alert": {"rules": [{"rule_name": "AnomalyNan", "args": {"threshold": -1}}]}}, "from 0 up"),
    ],
)
def test_a_bad_configuration_is_explained(watch, pair, config, words):
    with pytest.raises(MsprobeError, match=words):
        watch(config, *pair)


def test_a_missing_optimizer_is_explained(watch, pair):
    with pytest.raises(MsprobeError, match="needs the model and the optimizer"):
        watch({}, pair[0])


def test_what_matches_nothing_is_reported(watch, pair, caplog):
    model = nn.ModuleDict({"module": nn.ModuleDict({"decoder": pair[0]})})
    watch({"targets": {"decoder.2": {}, "module.decodr": {}}, "ops": ["nrom"]}, model, pair[1]).close()
    for words in ("mean 'norm'", "mean 'module.decoder.2'", "mean 'module.decoder'", "nothing was monitored"):
        assert words in caplog.text


def test_switching_while_the_job_runs(watch, pair, out, tmp_path, monkeypatch, caplog):
    on = '{"dynamic_on": true, // by hand\n "wg_distribution": true, "step_count_per_record": 100, %s}'
    edits = {
        1: on % '"collect_times": 2',
        5: on % '"ops": ["max"]',
        6: '{"dynamic_on": tru',
        8: '{"dynamic_on": false}',
    }
    path, texts = tmp_path / "monitor.json", {}

    def edit(step):
        texts[step] = path.read_text()
        if step in edits:
            path.write_text(edits[step])

    monkeypatch.setenv("DYNAMIC_MONITOR", "TRUE")
    watch({"wg_distribution": True}, *pair)
    train(*pair, 11, each_step=edit)
    rows = table(out, "grad_reduced")
    assert {step: "max" in row for (_, step), row in rows.items()} == {2: False, 3: False, 6: True, 7: True, 8: True}
    assert texts[4] == edits[1].replace("true", "false", 1)
    assert caplog.text.count("keeping the earlier configuration") == 1


@pytest.mark.parametrize("word", ["true", "yes", "On", "1"])
def test_every_spelling_of_true_is_switched_off(tmp_path, word):
    file = ConfigFile(tmp_path / "monitor.yaml")
    file.path.write_text(f"dynamic_on: {word}\n")
    assert file.changed() and file.read().dynamic_on
    file.switch_off()
    assert not file.read().dynamic_on


def test_a_full_disk_costs_only_its_steps(watch, pair, out, caplog):
    def fill(step):  # a limit on file size makes a write stop halfway, as a full disk does
        size = next(out.glob("*/actv_0-9.csv")).stat().st_size + 100 if step in (2, 3) else limits[0]
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))

    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    watch({"xy_distribution": True, "step_count_per_record": 10}, *pair)
    try:
        train(*pair, 6, each_step=fill)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert steps_in(out, "actv") == [0, 1, 4, 5]
    assert len(table(out, "actv")) == 4 * 12
    assert caplog.text.count("cannot write") == 1


def test_an_unusable_folder_does_not_stop_training(watch, pair, out, caplog):
    out.write_text("a file")
    watch(ALERTING, *pair)
    train(*pair, 2)
    assert caplog.text.count("cannot write") == 1


def test_files_cut_anywhere_keep_their_whole_entries(watch, pair, out):
    watch({"wg_distribution": True, "targets": ["4"]}, *pair)
    train(*pair, 1)
    rows, anomalies = next(out.glob("*/grad_reduced_0-0.csv")), out / "anomaly.json"
    for step in range(2):
        append_anomalies(anomalies, [Anomaly(rank=0, step=step, tag_name="x", group_mates=[0])])
    for path, read in ((rows, lambda path: list(read_rows(path))), (anomalies, read_anomalies)):
        whole = read(path)
        assert len(whole) == 2
        for size in range(path.stat().st_size, 40, -1):
            os.truncate(path, size)
            assert (found := read(path)) == whole[: len(found)]


def test_a_restart_appends_and_keeps_earlier_anomalies(watch, pair, out):
    pair[0][0].unused = nn.Parameter(torch.ones(1))
    config = ALERTING | {"step_count_per_record": 10}
    first = watch(config, *pair)
    train(*pair, 3)
    first.close()
    time = next(out.glob("*-rank0-*")).name.partition("-rank")[0]
    watch(config | {"append_output": [time, time]}, *pair, start_iteration=3)
    train(*pair, 3)
    assert len(list(out.glob("*/actv_0-9.csv"))) == 1 and steps_in(out, "actv") == list(range(6))
    assert [anomaly.step for anomaly in analyse(out).anomalies] == [0, 3]
    assert len(list(out.glob("anomaly_detected/rank0/*"))) == 2


def test_a_name_like_a_formula_stays_text(watch, pair, out):
    name = '=SUM(1,"2")'
    watch({"param_distribution": True}, nn.ModuleDict({name: pair[0]}), pair[1])
    train(*pair, 1)
    assert (f"'{name}.0.weight", 0) in table(out, "param_origin")
    assert next(read_rows(next(out.glob("*/param_origin_0-0.csv")))).name == f"{name}.0.weight"


def test_nothing_accumulates_from_step_to_step(watch, pair):
    watch(EVERYTHING | ALERTING, *pair)
    counts = []
    for _ in range(3):  # counting fills caches of its own, the first time
        train(*pair, 30)
        gc.collect()
        counts.append(Counter(map(type, gc.get_objects())))
    assert (counts[2] - counts[1]).total() < 30, counts[2] - counts[1]


def test_results_leave_an_accelerator_once_a_step(python, tmp_path):
    config = EVERYTHING | ALERTING | {"ops": ["norm", "zeros"], "mg_direction": True}
    (tmp_path / "config.json").write_text(json.dumps(config))
    script = """
import torch
from msprobe.pytorch import TrainerMon
from tests.monitor.runs import batch, mlp
from tests.pytorch import npu_double
model, x = mlp().to("npu"), batch(0).to("npu")
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, foreach=False)
TrainerMon("config.json").set_monitor(model, optimizer)
for step in range(2):
    npu_double.syncs.clear()
    output = model(x)
    output.sum().backward()
    optimizer.step()
    print(len(npu_double.syncs))
print(output.host.norm().item())
"""
    done = python("-c", script)
    *syncs, norm = done.stdout.split()
    assert syncs == ["1", "1"] and "msprobe:" not in done.stderr
    assert float(table(tmp_path / "monitor_output", "actv")["4.output", 1, 0]["norm"]) == pytest.approx(
        float(norm), 1e-5
    )
