import copy
import csv
import json
import random

import mindspore as ms
import numpy as np
import pytest
import torch
from torch import nn

from msprobe import MsprobeError, compare_models
from tests.experiment.models import IDS, WIDTH, Attention, Renamed, Transformer, distort


def named(result):
    return [(cause.module, cause.phase, cause.confirmed) for cause in result.causes]


def forward(*modules):
    return [(module, "forward", True) for module in modules]


def test_a_healthy_bfloat16_model_is_close_with_dropout_off(tmp_path):
    result = compare_models(Transformer().bfloat16().train(), Transformer().train(), (IDS,), out=tmp_path)
    assert result.verdict == "close" and 1e-3 < result.details.results["outputs"].error < 3e-2
    assert str(result).startswith("CLOSE: ") and "dropout was turned off" in str(result)
    assert json.loads((tmp_path / "verdict.json").read_text())["notes"] == result.details["notes"]
    with (tmp_path / "layers.csv").open() as table:
        assert [row["module"] for row in csv.DictReader(table)] == list(result.layers().module)


@pytest.mark.parametrize("path", ["blocks.0.attention", "blocks.0.mlp.1"])
def test_three_percent_in_bfloat16_is_named_and_confirmed(path):
    result = compare_models(distort(Transformer(1).bfloat16(), path, 0.03), Transformer(1), {"ids": IDS.numpy()})
    assert named(result) == forward(path) and result.details.complete
    assert result.details["causes"][0]["module"] == path


def test_a_small_factor_in_bfloat16_is_called_one():
    golden = nn.Sequential(nn.Linear(8, 8), nn.Tanh())
    target = copy.deepcopy(golden).bfloat16()
    target[0].register_forward_hook(lambda _, args, y: 1.025 * y)
    (cause,) = compare_models(target, golden, torch.randn(30, 8)).causes
    assert (cause.module, cause.confirmed) == ("0", True) and cause.evidence["factor"] == pytest.approx(1.025, abs=3e-3)


def test_a_norms_gradient_that_is_summed_in_bfloat16_over_a_long_batch_is_rounding():
    golden = nn.Sequential(nn.LayerNorm(8))
    x = 1 + torch.randn(512, 8, generator=torch.Generator().manual_seed(0))
    result = compare_models(copy.deepcopy(golden).bfloat16(), golden, x, loss=lambda y: y.float().exp().mean())
    assert result.verdict == "close"


def test_small_faults_behind_a_large_one_are_all_named_and_nothing_else_is():
    faults = {"blocks.0.attention.v": 0.8, "blocks.0.mlp": 0.002, "blocks.1.norm2": 0.001}
    target = Transformer()
    for path, size in faults.items():
        distort(target, path, size)
    result = compare_models(target, Transformer(), IDS)
    assert named(result) == forward(*faults) and "no other cause" in str(result)
    assert len(result.rows()) > 100


def test_a_model_with_other_names_and_nesting_is_isolated_too():
    assert compare_models(Renamed(), Transformer().eval(), IDS, copy_weights=True).verdict == "close"
    target = distort(distort(Renamed(), "stack.0.keys", 0.8), "stack.1.shrink", 0.001)
    result = compare_models(target, Transformer().eval(), IDS, copy_weights=True)
    assert named(result) == forward("stack.0.keys", "stack.1.shrink")


def test_a_fault_in_a_parents_own_code_and_one_in_a_gradient(tmp_path):
    class Unscaled(Attention):
        def forward(self, x, mask):
            return self.out((self.q(x) @ self.k(x).transpose(1, 2) + mask).softmax(-1) @ self.v(x))

    target = Transformer()
    target.blocks[0].attention.__class__ = Unscaled
    target.blocks[1].norm1.register_forward_hook(lambda _, args, y: 0.99 * y + (0.01 * y).detach())
    result = compare_models(target, Transformer(), IDS, level="L0", out=tmp_path)
    assert named(result) == [*forward("blocks.0.attention"), ("blocks.1.norm1", "backward", True)]


def test_an_isolated_fault_keeps_the_reason_that_the_comparison_gives():
    class Scaled(nn.Module):
        def __init__(self, factor):
            super().__init__()
            self.scale, self.inner = torch.tensor(factor), nn.Tanh()

        def forward(self, x):
            return self.inner(x.sin() * self.scale)

    golden = nn.Sequential(Scaled(1.0), nn.Linear(8, 8), nn.Tanh())
    target = copy.deepcopy(golden)
    target[0].scale = torch.tensor(2.0)
    target[1].weight.data = golden[1].weight.data.T.contiguous()
    causes = compare_models(target, golden, torch.randn(3, 8)).causes
    assert [(cause.module, cause.confirmed) for cause in causes] == [("0", True), ("1", True)]
    assert [cause.rule for cause in causes] == ["scalar", "weight"]


def test_a_wrong_gradient_of_the_models_own_input_is_a_cause():
    golden = nn.Linear(4, 4)
    target = copy.deepcopy(golden)
    target.register_forward_pre_hook(lambda _, args: 0.5 * args[0] + (0.5 * args[0]).detach())
    assert named(compare_models(target, golden, torch.randn(3, 4))) == [("", "backward", True)]


def test_models_with_unrelated_weights_are_pointed_to_copy_weights():
    models = (nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)) for _ in range(2))
    result = compare_models(*models, torch.randn(3, 8))
    assert named(result) == forward("0", "1") and "`copy_weights=True`" in str(result)


def test_work_that_moves_across_a_boundary_is_no_fault():
    def scaled(first, last):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8, bias=False))
        model[0].register_forward_hook(lambda _, args, y: first * y)
        model[2].register_forward_hook(lambda _, args, y: last * y)
        return model

    result = compare_models(scaled(3.0, 1.0), scaled(1.0, 3.0), torch.randn(4, 8))
    assert result.verdict == "close" and "divide their work differently" in str(result)


@pytest.mark.parametrize("shares", ["input", "output"])
def test_a_write_to_a_shared_tensor_is_not_hidden_by_the_substitutes(shares):
    class Residual(nn.Module):
        def __init__(self, inplace):
            super().__init__()
            torch.manual_seed(0)
            self.first, self.skip, self.act = nn.Linear(8, 8), nn.Identity(), nn.ReLU(inplace)

        def forward(self, x):
            x = self.first(x)
            return self.act(x if shares == "input" else self.skip(x)) + x

    x = torch.randn(4, 8)
    assert compare_models(Residual(True), Residual(True), x).verdict == "identical"
    assert compare_models(Residual(True), Residual(False), x).verdict == "diverged"


def test_layers_ranks_quantised_layers_and_does_not_charge_their_parents():
    target = Transformer()
    for path, bits in (("blocks.1.attention.v", 6), ("blocks.0.mlp.0", 4)):
        weight = target.get_submodule(path).weight.data
        step = weight.abs().max() / (2 ** (bits - 1) - 1)
        weight.copy_((weight / step).round() * step)
    layers = compare_models(target, Transformer(), IDS).layers()
    assert list(layers.module[:2]) == ["blocks.0.mlp.0", "blocks.1.attention.v"] and set(layers.basis) == {"isolated"}
    parent = layers.set_index("module").loc["blocks.0.mlp"]
    assert parent.own_error < 1e-6 and parent.accumulated_error > 0.01


def test_a_loss_and_a_call_of_ones_own():
    def generate(model, ids):
        for _ in range(2):
            ids = torch.cat([ids, model(ids)["logits"][:, -1:].argmax(-1)], 1)
        return ids

    def loss(output, reduction="mean"):
        return nn.functional.cross_entropy(output["logits"].flatten(0, 1), IDS.flatten(), reduction=reduction)

    target = distort(Transformer(1), "blocks.0.norm2", 0.01)
    assert named(compare_models(target, Transformer(1), IDS, call=generate)) == forward("blocks.0.norm2")
    result = compare_models(Transformer(1), Transformer(1), IDS, loss=(lambda output: loss(output, "sum"), loss))
    assert {cause.module for cause in result.causes} == {""}


def test_a_mindspore_port_gets_the_weights_and_its_default_epsilon_is_named():
    def port(epsilon):
        dense = ms.nn.Dense(6, WIDTH), ms.nn.Dropout(p=0.5), ms.nn.ReLU()
        return ms.nn.SequentialCell(*dense, ms.nn.LayerNorm((WIDTH,), epsilon=epsilon), ms.nn.Dense(WIDTH, 3))

    torch.manual_seed(0)
    golden = nn.Sequential(nn.Linear(6, WIDTH), nn.Dropout(0.5), nn.ReLU(), nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3))
    x = 0.1 * np.random.default_rng(0).normal(size=(5, 6))
    healthy = port(1e-5).set_train()
    result = compare_models(healthy, golden, x, copy_weights=True)
    assert result.verdict == "close" and result.details.results["gradients"].error < 1e-5
    result = compare_models(port(1e-7).set_train(), golden, ms.Tensor(x), copy_weights=True)
    assert named(result) == forward("3") and "epsilon" in result.causes[0].message
    assert named(compare_models(distort(golden, "0", 0.01), healthy, torch.tensor(x))) == forward("0")


@pytest.mark.parametrize("interrupted_call", [None, 2, 3])
def test_the_models_are_left_as_they_were(interrupted_call):
    """The golden model's third call is the one with rounded weights."""
    golden = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout()).train()
    target, x, calls = copy.deepcopy(golden).bfloat16(), torch.randn(8, 4), []
    golden(x).square().sum().backward()

    def meddle(module, args, output):
        calls.append((torch.rand(()), np.random.rand(), random.random()))
        golden[2].eval()
        if len(calls) == interrupted_call:
            raise KeyboardInterrupt

    def state():
        models = [(m.state_dict(), [p.grad for p in m.parameters()], m[2].training) for m in (target, golden)]
        return copy.deepcopy((models, torch.get_rng_state(), np.random.get_state()[1:3], random.getstate()[1]))

    golden[1].register_forward_hook(meddle)
    before, patched = state(), (nn.Module.__call__, nn.functional.dropout)
    if interrupted_call:
        with pytest.raises(KeyboardInterrupt):
            compare_models(target, golden, x)
    else:
        compare_models(target, golden, x)
    torch.testing.assert_close(state(), before, rtol=0, atol=0)
    assert (nn.Module.__call__, nn.functional.dropout) == patched


def test_bad_input_is_named():
    model = nn.Sequential(nn.Linear(4, 4), nn.Sequential(nn.Linear(5, 4)))
    x = torch.ones(2, 4)
    for message, arguments, options in (
        (r"target model failed in 1.0 \(RuntimeError: mat1.*Check that `inputs`", (model, model[0], x), {}),
        ("No installed backend takes model.pt, the golden model", (model, "model.pt", x), {}),
        ("not a tensor of one element.*`loss`", (model[0], model[0], x), {"loss": lambda y: y}),
        ("`call` must be a function", (model[0], model[0], x), {"call": "generate"}),
    ):
        with pytest.raises(MsprobeError, match=message):
            compare_models(*arguments, **options)
