import csv
import json

import msadapter  # noqa: F401
import numpy as np
import pytest
import torch

from msprobe.pytorch import TrainerMon
from msprobe_core.monitor.alerts.analysis import analyse


def train(config=None):
    rng = np.random.default_rng(0)
    model = torch.nn.Sequential(torch.nn.Linear(6, 8), torch.nn.Tanh(), torch.nn.Linear(8, 3))
    model.load_state_dict(
        {name: torch.tensor(rng.normal(size=tuple(p.shape)).astype("float32")) for name, p in model.named_parameters()}
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    monitor = config and TrainerMon(config)
    if monitor:
        monitor.set_monitor(model, optimizer)
    for _ in range(3):
        optimizer.zero_grad()
        output = model(torch.tensor(rng.normal(size=(16, 6)).astype("float32")))
        (output * output).sum().backward()
        seen = {"actv": output, "grad_reduced": model[2].weight.grad, "grad_unreduced": model[2].weight.grad}
        seen["exp_avg"] = optimizer.state[model[2].weight].get("exp_avg", output)
        seen = {kind: tensor.asnumpy().copy() for kind, tensor in seen.items()}
        optimizer.step()
    if monitor:
        monitor.close()
    return seen | {"actv_grad": 2 * seen["actv"], "param_updated": model[2].weight.asnumpy()}


def test_values_and_bit_identical_training(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("MONITOR_OUTPUT_DIR", str(tmp_path))
    config = {f"{kind}_distribution": True for kind in ("xy", "wg", "mv", "param", "ur")}
    config |= {"ops": ["norm", "zeros"], "mg_direction": True, "recording_l2_features": True}
    config["l2_targets"] = {hook: ["2"] for hook in ("linear_hook", "moe_router_weight_hook", "moe_router_logit_hook")}
    (tmp_path / "config.json").write_text(json.dumps(config))
    watched, plain = train(tmp_path / "config.json"), train()
    for kind, array in plain.items():
        assert np.array_equal(watched[kind], array)
        rows = csv.DictReader(next(tmp_path.glob(f"*/{kind}_2-2.csv")).read_text().splitlines())
        (row,) = (row for row in rows if row["name"] in ("2.output", "2.weight"))
        assert float(row["norm"]) == pytest.approx(np.linalg.norm(array), rel=1e-5), kind
    assert analyse(tmp_path).anomalies == [] and caplog.messages == []
