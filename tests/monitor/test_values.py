import copy
import csv
import json
import math
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

from benchmarks.decoder import build
from msprobe_core.monitor.sampling.samples import statistics
from msprobe_core.numerics.summary import summarise
from tests.monitor.runs import ALL_OPS, EVERYTHING, assert_describes, batch, mlp, steps_in, table, train

SAMPLES = Path(__file__).parent.parent / "data" / "monitor"


class Tiny(nn.Module):
    """The model behind mindstudio-probe's samples."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.fc = nn.Conv2d(1, 2, 3), nn.LayerNorm(8), nn.Linear(8, 3)

    def forward(self, x):
        return self.fc(torch.relu(self.norm(self.conv(x).flatten(1))))


def test_the_peers_files_are_reproduced(watch, out):
    def draw(*shape):
        return torch.from_numpy(rng.standard_normal(shape).astype("float32"))

    model, rng = Tiny(), np.random.RandomState(0)
    for parameter in model.parameters():
        parameter.data = 0.3 * draw(*parameter.shape)
    optimizer, rng = torch.optim.Adam(model.parameters(), lr=0.01), np.random.RandomState(1)
    watch(json.loads((SAMPLES / "config.json").read_text()), model, grad_acc_steps=1, optimizer=optimizer)
    for _ in range(2):
        optimizer.zero_grad()
        nn.functional.mse_loss(model(draw(2, 1, 4, 4)), draw(2, 3)).backward()
        optimizer.step()

    ours, theirs = ({path.name: path for path in root.glob("*/*.csv")} for root in (out, SAMPLES / "golden"))
    assert ours.keys() == theirs.keys() and len(ours) == 14
    for name, path in theirs.items():
        (header, *rows), (their_header, *their_rows) = (
            csv.reader(p.read_text().splitlines()) for p in (ours[name], path)
        )
        assert header == their_header
        assert [row[:-7] + row[-2:] for row in rows] == [row[:-7] + row[-2:] for row in their_rows]
        numbers = [np.array([row[-7:-2] for row in side], float) for side in (rows, their_rows)]
        np.testing.assert_allclose(*numbers, rtol=1e-5, atol=1e-7)  # another processor rounds float32 differently


def test_every_value_equals_one_computed_by_hand(watch, out):
    model = mlp()
    twin, optimizer = copy.deepcopy(model), torch.optim.Adam(model.parameters(), lr=0.01)
    extras = {"ops": ALL_OPS, "mg_direction": True, "ur_distribution": True}
    watch(EVERYTHING | extras, model, optimizer, grad_acc_steps=2)
    train(model, optimizer, 2, micro_batches=2)

    expected = {}
    twin[1].inplace, optimizer = False, torch.optim.Adam(twin.parameters(), lr=0.01)
    for step in range(2):
        optimizer.zero_grad()
        for micro in range(2):
            chain = [batch(100 * step + micro)]
            for layer in twin:
                chain.append(layer(chain[-1]))
                chain[-1].retain_grad()
            (chain[-1] - 1).square().mean().backward()
            for name, first, last in [("", 0, 5), *((str(index), index, index + 1) for index in range(5))]:
                for side, tensor in (("input", chain[first]), ("output", chain[last])):
                    expected["actv", f"{name}.{side}", step, micro] = tensor
                    expected["actv_grad", f"{name}.{side}", step, micro] = tensor.grad
        for name, p in twin.named_parameters():
            found = {"grad_reduced": p.grad, "grad_unreduced": p.grad, "param_origin": p, "other": torch.tensor(1.0)}
            if state := optimizer.state.get(p):
                mean, spread = state["exp_avg"] / (1 - 0.9 ** state["step"]), state["exp_avg_sq"]
                spread = (spread / (1 - 0.999 ** state["step"])).sqrt()
                found |= {key: state[key] for key in ("exp_avg", "exp_avg_sq")}
                found |= {"update": mean / (spread + 1e-8), "ratio": (mean / spread).nan_to_num()}
                found["other"] = ((p.grad.sign() * mean.sign()).mean() + 1) / 2
            expected |= {(kind, name, step): tensor.detach().clone() for kind, tensor in found.items()}
        optimizer.step()
        expected |= {("param_updated", name, step): p.detach().clone() for name, p in twin.named_parameters()}

    written = {(kind, *key): row for kind in {key[0] for key in expected} for key, row in table(out, kind).items()}
    assert written.keys() == expected.keys()
    for key, tensor in expected.items():
        if tensor is None:
            assert written[key]["norm"] == written[key]["shape"] == "nan"
        else:
            assert_describes(written[key], tensor)


@given(st.lists(st.sampled_from([math.nan, math.inf, -math.inf, 0.0, 1.5, -2.0]), min_size=1, max_size=4))
def test_nan_and_inf_spread_as_in_numpy(values):
    array = np.array(values)
    with np.errstate(invalid="ignore"):
        expected = [array.min(), array.max(), array.mean(), np.linalg.norm(array), np.isnan(array).sum()]
    np.testing.assert_allclose(list(statistics(summarise(array), array.size).values()), expected)


def test_training_is_bit_identical_and_the_model_stays_clean(watch):
    def run(config):
        model, ids = build("small", layers=2)
        model.blocks[0].mlp.append(nn.Dropout(0.3))
        optimizer = torch.optim.AdamW(model.parameters())
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1)
        monitor = config and watch(config, model, optimizer)
        for _ in range(3):
            optimizer.zero_grad()
            model(ids).backward()
            optimizer.step()
            schedule.step()
        weights = list(pickle.loads(pickle.dumps(model)).parameters())
        if monitor:
            monitor.close()
        return [*weights, torch.get_rng_state()]

    call = nn.Module.__call__
    extras = {"ops": ALL_OPS, "mg_direction": True, "ur_distribution": True, "recording_l2_features": True}
    watched = run(EVERYTHING | extras | {"l2_targets": {"linear_hook": ["head"]}})
    assert all(map(torch.equal, run(None), watched))
    assert nn.Module.__call__ is call


class Core(nn.Module):
    def forward(self, query, key):
        return query + key


@pytest.mark.parametrize("order", ["s,b,h,d", "b,s,h,d"])
def test_features(watch, out, order):
    torch.manual_seed(0)
    model = nn.ModuleDict({"core": Core(), "router": nn.Linear(64, 48)})
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    hooks = {name: ["0:router"] for name in ("linear_hook", "moe_router_weight_hook", "moe_router_logit_hook")}
    config = {"recording_l2_features": True, "l2_targets": hooks | {"attention_hook": ["core"]}, "sa_order": order}
    watch(config, model, optimizer)
    query, key = torch.randn(2, 5, 3, 2, 64)
    with torch.autocast("cpu"):
        logits = model["router"](model["core"](query, key))
    optimizer.step()

    q, k = (tensor[:, 0, 0] if order[0] == "s" else tensor[0, :, 0] for tensor in (query, key))
    shares = nn.functional.scaled_dot_product_attention(q, k, torch.eye(len(q)), is_causal=True)
    weight = model["router"].weight.detach()
    cosines = torch.cosine_similarity(weight[:, None], weight[None], -1)[~torch.eye(48, dtype=torch.bool)]
    spectral = torch.linalg.matrix_norm(weight, 2)
    for kind, column, value, tolerance in [
        ("attention_hook", "entropy", torch.special.entr(shares).sum(-1).mean(), 1e-5),
        ("attention_hook", "softmax_max", shares.amax(-1).mean(), 1e-5),
        ("moe_router_weight_hook", "router_weight_similarity", cosines.mean(), 1e-3),
        (
            "moe_router_logit_hook",
            "per_token_expert_entropy",
            torch.special.entr(logits.float().softmax(-1)).sum(-1).mean(),
            1e-5,
        ),
        ("linear_hook", "kernel_norm", spectral, 1e-3),
        ("linear_hook", "sr", weight.norm() / spectral, 1e-3),
    ]:
        (row,) = table(out, kind).values()
        assert float(row[column]) == pytest.approx(value.item(), rel=tolerance)


class Checkpointed(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.first, self.shared, self.reentrant = nn.Linear(6, 6), nn.Linear(6, 6), reentrant

    def forward(self, x):
        def twice(x):
            return self.shared(self.shared(x))

        x = self.first(x)
        return twice(x) if self.reentrant is None else checkpoint(twice, x, use_reentrant=self.reentrant)


def test_recomputation_changes_no_row(watch, tmp_path, monkeypatch):
    tables = []
    for reentrant in (None, False, True):
        monkeypatch.setenv("MONITOR_OUTPUT_DIR", str(root := tmp_path / str(reentrant)))
        torch.manual_seed(0)
        model = Checkpointed(reentrant)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        watch({"xy_distribution": True}, model, optimizer, 2)
        train(model, optimizer, 1, micro_batches=2)
        tables.append([table(root, "actv"), table(root, "actv_grad")])
    assert tables[0] == tables[1] == tables[2]
    assert {key[0] for key in tables[0][1]} >= {"shared.input", "shared@1.input"}


def test_gradients_of_each_micro_batch_and_main_grad(watch, out):
    model = mlp()
    weight, optimizer = model[4].weight, torch.optim.SGD(model.parameters(), lr=0.1)
    weight.main_grad, totals = torch.zeros_like(weight), []

    def as_megatron_does(parameter):
        totals.append(parameter.main_grad.add_(parameter.grad).clone())
        parameter.grad = None

    weight.register_post_accumulate_grad_hook(as_megatron_does)
    watch({"wg_distribution": True, "monitor_mbs_grad": True, "targets": {"4.weight": {}}}, model, 2, optimizer)
    train(model, optimizer, 1, micro_batches=2)
    rows = table(out, "grad_unreduced")
    assert list(rows) == [("4.weight", 0, 0), ("4.weight", 0, 1)]
    for row, total in zip([*rows.values(), *table(out, "grad_reduced").values()], [*totals, totals[1]], strict=True):
        assert_describes(row, total)


def test_virtual_stages_and_squashed_names(watch, out):
    def stage():
        return nn.Sequential(nn.ModuleDict({"layers": nn.ModuleList(nn.Linear(6, 6) for _ in range(11))}))

    stages = [stage(), stage()]
    optimizer = torch.optim.SGD([p for stage in stages for p in stage.parameters()], lr=0.1)
    watch(EVERYTHING | {"squash_name": True, "targets": {"1:layers.1": {}}}, stages, optimizer)
    stages[1][0]["layers"][1](stages[0][0]["layers"][1](batch(0))).sum().backward()
    optimizer.step()
    names = {(row["vpp_stage"], row["name"]) for kind in ("actv", "param_origin") for row in table(out, kind).values()}
    assert names == {("1", f"layers.1.{end}") for end in ("input", "output", "weight", "bias")}


def test_step_windows_and_evaluation(watch, out):
    def evaluate(step):
        model.eval()(batch(0))
        model.train()

    model = mlp()
    optimizer, call = torch.optim.SGD(model.parameters(), lr=0.1), nn.Module.__call__
    window = {"start_step": 12, "step_interval": 2, "collect_times": 3, "step_count_per_record": 5}
    watch({"xy_distribution": True, "forward_only": True} | window, model, optimizer, start_iteration=10)
    train(model, optimizer, 10, each_step=evaluate)
    assert sorted(path.name for path in out.glob("*/*.csv")) == ["actv_10-14.csv", "actv_15-19.csv"]
    assert {key[1:] for key in table(out, "actv")} == {(12, 0), (14, 0), (16, 0)}
    assert nn.Module.__call__ is call


def test_a_closure_and_a_subclass_make_one_step(watch, out):
    class Wrapped(torch.optim.SGD):
        def step(self, closure=None):
            return super().step(closure)

    model = mlp()
    torch.optim.SGD(model.parameters())  # from now on the base class's step runs the hooks too
    optimizer = Wrapped(model.parameters(), lr=0.1)
    watch({"wg_distribution": True}, model, optimizer)
    optimizer.step(lambda: model(batch(0)).sum().backward())
    assert steps_in(out, "grad_reduced") == [0]
    assert_describes(table(out, "grad_reduced")["0.weight", 0], model[0].weight.grad)


def test_the_api_format_writes_nothing(configure, out):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    monitor = configure({"format": "api", "wg_distribution": True})
    monitor.set_wrapped_optimizer(optimizer)
    monitor.monitor_gnorm_with_ad(model)
    monitor.reload_xy(True)
    output = model(batch(0))
    output.sum().backward()
    for then in (optimizer.step, monitor.close):
        (forward, backward), (reduced, unreduced) = monitor.generate_xy_metrics(), monitor.generate_wgrad_metrics({})
        assert forward["0:4.output:0/rank0/actv"]["norm"] == pytest.approx(output.norm().item())
        assert backward["0:4.output:0/rank0/actv_grad"]["norm"] == pytest.approx(48**0.5)
        assert reduced["0:0.bias/rank0/post_grad"] == unreduced["0:0.bias/rank0/acc_grad"]
        then()
    assert not out.exists()


def test_extra_tensors_stacks_and_structure(watch, out):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    monitor = watch({"print_struct": True, "stack_info": True, "mg_direction": True, "ops": ["id"]}, model, optimizer)
    monitor.adhoc_check(torch.tensor([3.0, 4.0]), "loss", "parts", [0], ["norm"])
    monitor.adhoc_check(torch.ones(2), "elsewhere", "x", [1], ["norm"])
    with pytest.raises(SystemExit):
        train(model, optimizer, 1)
    other = table(out, "other")
    assert (other["loss.parts", 0]["norm"], other["0.bias", 0]["id"], len(other)) == ("5.0", "1.0", 7)
    structure = json.loads((out / "module_struct/rank0/module_struct.json").read_text())
    assert structure["0:4"]["output_grad"] == "size=(16, 3), dtype=torch.float32"
    assert "runs.py" in next(out.glob("*/stack_info.csv")).read_text()


def test_small_values_are_not_rounded_away_by_default(watch, out):
    optimizer = torch.optim.Adam((model := mlp()).parameters())
    watch({"mv_distribution": True, "ops": ["min", "norm"], "ndigits": None}, model, optimizer)
    train(model, optimizer, 1)
    moment = optimizer.state[model[2].bias]["exp_avg_sq"].clone()
    train(model, optimizer, 1)
    assert 0 < float(table(out, "exp_avg_sq")["2.bias", 1]["min"]) == moment.min().item() < 5e-7
