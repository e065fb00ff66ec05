"""Each module's effect and the precision plan, against exchanging the modules for real."""

import copy
import json
import pickle

import mindspore as ms
import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import msprobe
from msprobe.pytorch import PrecisionDebugger
from tests.experiment import quantised_layers as q
from tests.experiment.small import Layer, data

X = data(24, 32)


def compared(target, golden, x=X, **options):
    return msprobe.compare_models(target, golden, x, gradients=False, level="L0", **options)


def effects_of(result):
    return result.layers().set_index("module").effect


def with_torch_ao(golden):
    return torch.ao.quantization.quantize_dynamic(golden, {nn.Linear})


def with_torchao(golden):
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    quantize_(target := copy.deepcopy(golden), Int8WeightOnlyConfig())
    return target


def greedy_bytes(target, golden, limit):
    """Each step measures every layer that is left."""
    sizes = {path: sum(w.nbytes for w in golden.get_submodule(path).parameters()) for path in q.linear_paths(golden)}

    def square(paths):
        return q.output_error(q.exchanged(target, paths, golden.get_submodule), golden, X) ** 2

    kept = []
    while (now := square(kept)) > limit**2:
        kept.append(max(sorted(sizes.keys() - kept), key=lambda path: (now - square([*kept, path])) / sizes[path]))
    return sum(map(sizes.get, kept))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("quantise", "seed"), [(q.packed, 0), (with_torch_ao, 1), (with_torchao, 2)])
def test_effects_and_plans_agree_with_measurements(quantise, seed):
    golden = q.network(seed).requires_grad_(bool(seed))
    target = quantise(golden)
    result = compared(target, golden)
    effects, measured = effects_of(result), pd.Series(q.measured_effects(target, golden, X, q.linear_paths(golden)))
    assert set(effects.index) == {path for path, _ in target.named_modules()}
    assert effects[measured.index].rank().corr(measured.rank()) > 0.9
    assert list(effects[measured.index]) == pytest.approx(list(measured), rel=0.3)
    assert effects["0.norm"] == 0

    limit = 0.4 * q.output_error(target, golden, X)
    plan = result.precision_plan(limit)
    error = q.output_error(q.exchanged(target, plan.modules, golden.get_submodule), golden, X)
    assert plan.error == pytest.approx(error, rel=1e-3) and error <= limit
    assert 0 < plan.kept_bytes <= 1.2 * greedy_bytes(target, golden, limit)


def test_an_error_that_the_next_layer_removes_has_no_effect():
    def model(offset):
        torch.manual_seed(0)
        shifted = Layer(lambda self, x: self.inner(x) + offset, inner=nn.Linear(32, 32))
        return nn.Sequential(shifted, nn.LayerNorm(32), Layer(lambda self, x: x * (1 + offset)))

    effects = effects_of(compared(model(0.05), model(0.0)))
    assert effects["0"] < 1e-5 and effects["2"] == pytest.approx(0.05, rel=0.01)


def test_the_effect_on_a_few_outputs_is_exact():
    golden = nn.Sequential(q.network(depth=1), nn.Linear(16, 3))
    target, paths = q.packed(golden), q.linear_paths(golden)
    measured = q.measured_effects(target, golden, X[:1], paths)
    assert dict(effects_of(compared(target, golden, X[:1]))[paths]) == pytest.approx(measured, rel=0.1)


def test_a_golden_model_without_gradients_gives_no_effect_and_still_a_plan():
    def call(model, x):
        return model(x).detach()

    golden = q.network(depth=2)
    result = compared(target := q.packed(golden), golden, call=call)
    assert effects_of(result)[q.linear_paths(golden)].isna().all()
    limit = 0.5 * q.output_error(target, golden, X)
    assert 0 < result.precision_plan(limit).kept_bytes <= 1.2 * greedy_bytes(target, golden, limit)


def test_a_plan_holds_on_each_batch_is_stored_and_leaves_the_models_alone(tmp_path):
    golden = q.network(depth=2).append(nn.BatchNorm1d(16)).train()
    target = q.packed(golden)
    result = compared(target, golden, out=tmp_path)
    before = copy.deepcopy([target.state_dict(), golden.state_dict()]), torch.get_rng_state()
    batches = [data(8, 32, seed=2), (data(5, 32, seed=3) * 0.1,)]
    with torch.inference_mode():
        plan = result.precision_plan(0.03, iter(batches))
    torch.testing.assert_close(
        ([target.state_dict(), golden.state_dict()], torch.get_rng_state()), before, rtol=0, atol=0
    )
    assert all(weight.grad is None for weight in golden.parameters())
    assert all(isinstance(target.get_submodule(path), q.PackedInt4) for path in plan.modules)

    kept = []
    for step in plan.steps:
        kept += step.added
        mixed = q.exchanged(target, kept, golden.get_submodule)
        assert step.error == pytest.approx(
            max(q.output_error(mixed, golden, x) for x in (batches[0], *batches[1])), 1e-3
        )
    assert plan.steps[0].error > 0.03 >= plan.error and sorted(kept) == sorted(plan.modules)
    assert f"modules = {json.dumps(plan.modules)}" in str(plan) and "2 batches" in str(plan)
    assert json.loads((tmp_path / "precision_plan.json").read_text())["modules"] == plan.modules
    assert result.precision_plan(0.9).modules == []
    assert result.precision_plan(0).modules == q.linear_paths(golden)
    compared(target, golden, out=tmp_path)
    assert not (tmp_path / "precision_plan.json").exists()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_plan_for_half_precision_keeps_the_layer_that_cancels(dtype):
    golden = q.network(depth=2)
    golden.insert(
        0, Layer(lambda self, x: self.plus(x) - self.minus(x), plus=nn.Linear(32, 32), minus=nn.Linear(32, 32))
    )
    golden[0].minus.load_state_dict({name: 0.98 * value for name, value in golden[0].plus.state_dict().items()})
    target = copy.deepcopy(golden).to(dtype)
    result = compared(target, golden)
    assert effects_of(result).idxmax() in ("0.plus", "0.minus")
    plan = result.precision_plan(0.25 * q.output_error(target, golden, X))
    assert plan.modules == ["0"]
    mixed = q.exchanged(target, ["0"], lambda path: q.InFloat32(golden[0], dtype))
    with torch.no_grad():
        assert plan.error == pytest.approx(float((mixed(X.to(dtype)) - golden(X)).norm() / golden(X).norm()), rel=0.01)
    assert result.precision_plan(1e-6).modules == [""]


def test_a_plan_for_float16_keeps_the_module_around_an_overflow():
    golden = q.network(depth=2)
    golden.insert(1, nn.Sequential(nn.Linear(32, 32), nn.LayerNorm(32)))
    golden[1][0].weight.data *= 1e5
    result = compared(copy.deepcopy(golden).half(), golden)
    assert effects_of(result).idxmax() == "1.0"
    plan = result.precision_plan(0.01)
    assert plan.modules == ["1"] and plan.steps[0].error is None and "NaN, Inf" in str(plan)


@pytest.mark.filterwarnings("ignore")
def test_a_plan_for_quantised_activations_keeps_the_coarse_layer():
    ao = torch.ao.quantization
    torch.manual_seed(0)
    golden = nn.Sequential(
        ao.QuantStub(), nn.Conv2d(3, 8, 3), nn.Conv2d(8, 8, 3), nn.Flatten(), ao.DeQuantStub()
    ).eval()
    target, images = with_noisy_weights(golden, {"2": 0.1}), data(4, 3, 8, 8)
    target.qconfig = ao.get_default_qconfig()
    ao.prepare(target, inplace=True)(images)
    result = compared(ao.convert(target), golden, images)
    assert effects_of(result).idxmax() == "2"
    assert result.precision_plan(0.06).modules == ["2"]


def test_a_kept_module_leaves_autocast():
    def plain(model, x):
        return model(x)

    model = q.network(depth=1)
    result = compared(model, model, call=(torch.autocast("cpu", torch.bfloat16)(plain), plain))
    plan = result.precision_plan(0.8 * result.details.results["outputs"].error)
    assert plan.modules and plan.modules != [""]


def in_mindspore(model):
    cells = []
    for layer in model:
        if isinstance(layer, nn.Linear):
            weight, bias = (ms.Tensor(value.detach().numpy()) for value in (layer.weight, layer.bias))
            cells.append(ms.nn.Dense(layer.in_features, layer.out_features, weight, bias))
        else:
            cells.append(ms.nn.Tanh())
    return ms.nn.SequentialCell(cells)


@pytest.mark.parametrize("sides", [(True, True), (True, False), (False, True)])
def test_either_model_may_be_in_mindspore(sides):
    torch.manual_seed(0)
    golden = nn.Sequential(nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 32)).eval()
    target = with_noisy_weights(golden, {"0": 0.01, "2": 0.05, "4": 0.002})
    models = (in_mindspore(model) if is_ported else model for model, is_ported in zip((target, golden), sides))
    result = compared(*models)
    measured = q.measured_effects(target, golden, X, ["0", "2", "4"])
    assert dict(effects_of(result)[list(measured)]) == pytest.approx(measured, rel=0.2)
    plan = result.precision_plan(0.5 * measured["2"])
    assert plan.modules == ["2"]
    assert plan.error == pytest.approx(
        q.output_error(q.exchanged(target, ["2"], golden.get_submodule), golden, X), 1e-3
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("1%",), "max_error"),
        ((np.nan,), "max_error"),
        ((0.1, X), "list"),
        ((0.1, []), "list"),
        ((0.1, [X[:, :5]]), "model failed in"),
    ],
)
def test_bad_arguments_of_a_plan_are_named(small_result, arguments, message):
    with pytest.raises(msprobe.MsprobeError, match=message):
        small_result.precision_plan(*arguments)


@pytest.fixture(scope="module")
def small_result():
    golden = q.network(depth=1)
    return compared(q.packed(golden), golden)


def test_a_plan_needs_both_models_as_modules(small_result):
    golden = q.network(depth=1)
    for result in (pickle.loads(pickle.dumps(small_result)), compared(lambda x: golden(x).detach(), golden)):
        with pytest.raises(msprobe.MsprobeError, match="needs both as modules"):
            result.precision_plan(0.1)


def dumped(model, folder, level):
    debugger = PrecisionDebugger(dump_path=str(folder), level=level)
    debugger.start(model)
    with torch.no_grad():
        model(X)
    debugger.stop()
    debugger.step()
    return folder


def with_noisy_weights(golden, sizes):
    target = copy.deepcopy(golden)
    for path, size in sizes.items():
        weight = target.get_submodule(path).weight
        weight.data += size * weight.std() * torch.randn_like(weight)
    return target


@pytest.mark.parametrize("level", ["L0", "L1", "mix"])
def test_plain_dumps_rank_only_what_stands_out(level, tmp_path):
    torch.manual_seed(0)
    golden = nn.Sequential(*(q.Residual(32, 64, 1.0) for _ in range(5)))
    paths, folder = q.linear_paths(golden), dumped(golden, tmp_path / "golden", level)
    for worst in paths[::4]:
        target = with_noisy_weights(golden, dict.fromkeys(paths, 0.005) | {worst: 0.02})
        layers = msprobe.compare(dumped(target, tmp_path / worst, level), folder).layers().set_index("module")
        assert layers.index[0] == layers.effect.idxmax() == worst
        assert layers.effect[worst] == pytest.approx(q.measured_effects(target, golden, X, [worst])[worst], rel=0.6)
        assert layers.effect[paths].drop(worst).nunique() == 1
        assert np.isnan(layers.effect["4.norm"])
