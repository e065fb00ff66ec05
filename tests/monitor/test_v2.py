import csv
import json
import sqlite3

import pytest
import torch

from msprobe import MsprobeError
from msprobe.core.monitor_v2.trainer import TrainerMonitorV2
from msprobe_core.cli import main

ALL = {name: {"enabled": True, "ops": ["norm"]} for name in ("module", "weight_grad", "optimizer", "param")}


def create(tmp_path, **config):
    (tmp_path / "v2.json").write_text(json.dumps({"output_dir": str(tmp_path / "out"), **config}))
    return TrainerMonitorV2(tmp_path / "v2.json")


def rows(tmp_path, name):
    return list(csv.DictReader((tmp_path / "out/rank_0" / f"{name}.csv").read_text().splitlines()))


@pytest.mark.parametrize("automatic", [True, False])
def test_the_chosen_steps_have_the_true_values(tmp_path, automatic):
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.ReLU(inplace=True))
    optimizer, expected = torch.optim.Adam(model.parameters()), {}
    window = {"start_step": 1, "stop_step": 4, "step_count_per_record": 2, "patch_optimizer_step": automatic}
    monitor = create(tmp_path, monitors=ALL, **window)
    monitor.start(model, optimizer, grad_acc_steps=2)
    for step in range(5):
        for _ in range(2):
            (output := model(torch.randn(2, 3))).sum().backward()
        weight, expected[step, "1.output.0", "forward"] = model[0].weight, output.norm().item()
        expected[step, "0.weight", "reduced"] = weight.grad.norm().item()
        optimizer.step(), optimizer.zero_grad(), monitor.step()
        expected[step, "0.weight", "param_updated"] = weight.norm().item()
        expected[step, "0.weight.exp_avg", "exp_avg"] = optimizer.state[weight]["exp_avg"].norm().item()
    monitor.stop()
    found = [row for name in ALL for window in ("1-2", "3-4") for row in rows(tmp_path, f"{name}_step{window}")]
    values = {(int(row["step"]), row["module_name"], row["scope"]): float(row["norm"]) for row in found}
    assert {key: values[key] for key in expected if key in values} == pytest.approx(
        {key: value for key, value in expected.items() if key[0] in (1, 2, 3)}, rel=1e-5
    )
    assert {(1, "0.weight", "unreduced"), (1, "0.grad_output.0", "backward")} <= values.keys()
    assert {row["micro_step"] for row in found if "micro_step" in row} == {"2"}
    assert main(["data2db", "--db", str(tmp_path), "--data", str(tmp_path / "out")]) == 0
    assert sqlite3.connect(tmp_path / "monitor_data.trend.db").execute(
        "SELECT count(*) FROM trend_data"
    ).fetchone() == (len(found),)


def test_mindspore_targets_and_stages_without_an_optimizer(tmp_path):
    import mindspore as ms

    model = ms.nn.SequentialCell(ms.nn.Dense(3, 2), ms.nn.ReLU()).set_train()
    monitor = create(tmp_path, framework="ms", monitors={"module": {"targets": "1"}})
    monitor.start([model])
    model(ms.ops.ones((1, 3)))
    monitor.step(), monitor.stop()
    assert [row["module_name"] for row in rows(tmp_path, "module_step0-0")] == ["0:1.input.0", "0:1.output.0"]


def test_mistakes_are_named(tmp_path):
    for config, said in (({}, "enables no monitor"), ({"monitors": {"modul": {}}}, "Did you mean 'module'")):
        with pytest.raises(MsprobeError, match=said):
            create(tmp_path, **config)
    with pytest.raises(MsprobeError, match="needs the optimizer"):
        create(tmp_path, monitors=ALL).start(torch.nn.ReLU())


def test_a_shorter_second_run_does_not_mix_with_the_first(tmp_path):
    for steps in (3, 1):
        monitor = create(tmp_path, monitors={"module": {}})
        monitor.start(model := torch.nn.Linear(1, 1))
        for _ in range(steps):
            model(torch.ones(1))
            monitor.step()
        monitor.stop()
    assert [file.name for file in tmp_path.glob("out/rank_0/*")] == ["module_step0-0.csv"]
    assert len(list(tmp_path.glob("out/earlier/*/rank_0/*.csv"))) == 3
