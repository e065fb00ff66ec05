import json
import math

import pytest
import torch
from torch import nn

from benchmarks.decoder import VOCABULARY, build
from msprobe_core.hookspecs import hookimpl
from msprobe_core.monitor.alerts.analysis import analyse
from msprobe_core.monitor.alerts.anomalies import Anomaly, in_causal_order
from msprobe_core.plugins import Plugins
from tests.monitor.runs import ALERTING, batch, mlp, train

AT = 6


def spike(model, optimizer):
    def amplify(module, args, output):
        output.register_hook(lambda gradient: gradient * 1000)

    return model.blocks[1].mlp[0].register_forward_hook(amplify)


def nan(model, optimizer):
    model.blocks[1].norm2.eps = -100.0


def inf(model, optimizer):
    model.blocks[0].mlp[2].bias.data[3] = -math.inf


def freeze(model, optimizer):
    model.blocks[1].attention.out.requires_grad_(False)


def detach(model, optimizer):
    model.blocks[0].mlp[1].register_forward_hook(lambda module, args, output: output.detach())


def zero_gradient(model, optimizer):
    model.norm.weight.register_hook(torch.zeros_like)


def zero_rate(model, optimizer):
    optimizer.param_groups[1]["lr"] = 0.0


def drop(model, optimizer):
    del optimizer.param_groups[1]


def untie(model, optimizer):
    model.head.weight = nn.Parameter(model.head.weight.detach().clone())


@pytest.mark.parametrize(
    ("fault", "name", "kind"),
    [
        (spike, "blocks.1.mlp.0.output", "actv_grad"),
        (nan, "blocks.1.norm2.output", "actv"),
        (inf, "blocks.0.mlp.2.output", "actv"),
        (freeze, "blocks.1.attention.out.bias", "no_grad"),
        (detach, "blocks.0.mlp.0.bias", "no_grad"),
        (zero_gradient, "norm.weight", "no_grad"),
        (zero_rate, "position.weight", "no_update"),
        (drop, "position.weight", "no_update"),
        (untie, "head.weight", "untied"),
        (None, None, None),
    ],
)
def test_a_planted_fault_is_reported_first(watch, out, fault, name, kind):
    model, _ = build("small", layers=2, width=32, tokens=16)
    model.head.weight = model.embedding.weight
    others = [parameter for parameter in model.parameters() if parameter is not model.position.weight]
    optimizer = torch.optim.AdamW([{"params": others}, {"params": [model.position.weight]}])
    watch(ALERTING, model, optimizer)
    for step in range(AT + 3 if fault else 40):
        for group in optimizer.param_groups if step < AT else ():
            group["lr"] = 1e-3 * step / AT
        if step == AT and fault:
            fault(model, optimizer)
        model.zero_grad()
        model(torch.randint(VOCABULARY, (4, 16))).backward()
        optimizer.step()
    found = [(anomaly.step, anomaly.name, anomaly.kind) for anomaly in analyse(out).anomalies]
    assert found[:1] == ([(AT, name, kind)] if fault else [])
    dumped = out / "anomaly_detected/rank0/anomaly.json"
    assert len(json.loads(dumped.read_text())) == len(found) if fault else not dumped.exists()


def test_masks_adapters_and_gradients_of_mere_noise_are_healthy(watch, out):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.frozen, self.down, self.up = nn.Linear(6, 6).requires_grad_(False), nn.Linear(6, 2), nn.Linear(2, 6)
            self.key, self.softmax = nn.Linear(6, 6), nn.Softmax(-1)
            self.layer = nn.TransformerEncoderLayer(6, 2, 8, dropout=0)
            nn.init.zeros_(self.up.weight)

        def forward(self, x):
            mask = nn.Transformer.generate_square_subsequent_mask(len(x))
            x = self.frozen(x) + self.up(self.down(x))
            return self.layer(self.softmax(x @ self.key(x).T + mask) @ x, mask)

    torch.manual_seed(0)
    model = Model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    monitor = watch(ALERTING | {"alert": {"rules": [{"rule_name": "AnomalyNan"}]}}, model, optimizer)
    train(model, optimizer, 8)
    monitor.close()
    assert analyse(out).anomalies == []


def test_what_began_just_before_the_end_is_reported_on_closing(watch, out):
    model = mlp()
    model[0].unused = nn.Parameter(torch.ones(2))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    monitor = watch({}, model, optimizer)
    train(model, optimizer, 2)
    monitor.close()
    assert [(a.step, a.name, a.kind) for a in analyse(out).anomalies] == [(0, "0.unused", "no_grad")]


def test_the_moving_average_and_a_rule_from_a_plugin(configure, out):
    readings = []

    class Above:
        def __init__(self, limit):
            self.limit = limit

        def fires(self, reading):
            readings.append(reading)
            return reading.value > self.limit

    class Plugin:
        @hookimpl
        def msprobe_alert_rules(self):
            return {"Above": Above}

    rules = [
        {"rule_name": "above", "args": {"limit": 50}},
        {"rule_name": "AnomalyTurbulence", "args": {"threshold": 1}},
    ]
    monitor = configure({"checks": [], "alert": {"rules": rules, "dump": True}}, plugins=Plugins([Plugin()]))
    optimizer = torch.optim.SGD((model := mlp()).parameters())
    monitor.set_monitor(model, optimizer)
    for value in (0.0, 10.0, 20.0, math.nan, 20.3, 100.0):
        monitor.adhoc_check(torch.tensor(value), "loss", "total")
        optimizer.step()
    assert [reading.history for reading in readings] == pytest.approx([None, None, 10, 10.1, 10.1, 10.202])
    first, second = json.loads((out / "anomaly_detected/rank0/anomaly.json").read_text()).items()
    assert first[0] == "0:loss.total/rank0/adhoc_step_4_call_0"
    assert " ".join(first[1]) == "rank step micro_step pp_stage vpp_stage call_id tag_name message group_mates"
    assert "AnomalyTurbulence" in first[1]["message"] and "Rule Above" in second[1]["message"]


def test_nan_is_seen_whichever_ops_are_written(watch, out):
    optimizer = torch.optim.SGD((model := mlp()).parameters())
    watch(ALERTING | {"ops": ["zeros", "id"]}, model, optimizer)
    model(batch(0) * math.nan)
    optimizer.step()
    assert analyse(out).anomalies[0].name == ".input"


def test_causal_order_follows_the_pipeline():
    places = [
        (1, 0, "actv", 0, 0, 9),
        (1, 0, "post_0", 0, 1, 1),
        (1, 0, "actv", 0, 1, 2),
        (1, 0, "actv", 1, 0, 12),
        (1, 0, "actv_grad", 1, 1, 20),
        (1, 0, "actv_grad", 0, 0, 15),
        (1, 1, "actv", 0, 0, 30),
        (1, 1, "post_0", 0, 1, 31),
        (1, 1, "post_grad", 0, 1, 32),
        (1, 0, "replicas", 0, 1, 0),
        (2, 0, "actv", 0, 0, 0),
    ]
    anomalies = [
        Anomaly(
            rank=pp, step=step, micro_step=micro, vpp_stage=vpp, pp_stage=pp, call_id=call, tag_name=f"x/rank0/{kind}"
        )
        for step, micro, kind, vpp, pp, call in places
    ]
    assert in_causal_order(reversed(anomalies)) == anomalies


@pytest.mark.parametrize(("steps", "used", "reported"), [(10, "experts", 0), (101, "experts", 2), (10, "dense", 4)])
def test_an_expert_may_idle_while_others_work(watch, out, steps, used, reported):
    model = nn.ModuleDict({"dense": nn.Linear(6, 2), "experts": nn.ModuleList(nn.Linear(6, 2) for _ in range(2))})
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    watch({}, model, optimizer)
    for step in range(steps):
        optimizer.zero_grad()
        hidden = model["dense"](batch(step))
        (hidden + model["experts"][0](batch(step)) if used == "experts" else hidden).square().mean().backward()
        optimizer.step()
    assert len(analyse(out).anomalies) == reported
