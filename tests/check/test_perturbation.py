import csv
import json
import re

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from torch import nn
from torch.nn import functional as F

from msprobe.pytorch import PrecisionDebugger
from msprobe_core.check.perturbation import changes
from msprobe_core.check.perturbation.preheat import Preheat
from msprobe_core.errors import MsprobeError

MODES = ("improve_precision", "add_noise", "bit_noise", "change_value", "no_change", "to_cpu")


@pytest.fixture
def perturbed(tmp_path):
    """Run a function for some steps under the task. Returns its last result and the rows of the file."""

    def run(function, steps=1, **options):
        config = tmp_path / "config.json"
        config.write_text(json.dumps({"task": "free_benchmark", "free_benchmark": options}))
        debugger = PrecisionDebugger(config, dump_path=tmp_path)
        try:
            for _ in range(steps):
                debugger.start()
                result = function()
                debugger.stop()
                debugger.step()
        finally:
            debugger.close()
        with (tmp_path / "free_benchmark.csv").open() as file:
            return result, list(csv.DictReader(file))

    return run


def training():
    torch.manual_seed(0)
    layers = [nn.Linear(8, 8), nn.BatchNorm1d(8), nn.ReLU(inplace=True), nn.Dropout(0.5), nn.RReLU(), nn.Linear(8, 8)]
    model, x = nn.Sequential(*layers), torch.randn(6, 8)
    optimizer = torch.optim.Adam(model.parameters(), 0.1)

    def step():
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16):
            y = model(x)[None].mul_(2)
            loss = F.scaled_dot_product_attention(y, y, y, dropout_p=0.5).float().square().mean()
        loss.backward()
        optimizer.step()
        return [loss, *model.state_dict().values(), torch.get_rng_state()]

    return step


@pytest.mark.parametrize("stage", ["forward", "backward"])
@pytest.mark.parametrize("mode", MODES)
def test_check_leaves_training_bit_identical(perturbed, caplog, mode, stage):
    plain = training()
    expected = [plain(), plain()][-1]
    result, rows = perturbed(training(), 2, pert_mode=mode, fuzz_stage=stage)
    assert all(map(torch.equal, result, expected))
    assert "perturbed 0 calls" not in caplog.text and "Could not" not in caplog.text and "could not" not in caplog.text
    assert not rows or mode not in ("no_change", "to_cpu")


@pytest.mark.parametrize(
    ("mode", "stage"), [("bit_noise", "forward"), ("add_noise", "forward"), ("bit_noise", "backward")]
)
def test_an_ill_conditioned_op_ranks_first(perturbed, caplog, mode, stage):
    torch.manual_seed(0)
    weight, x = torch.randn(16, 16, requires_grad=True), torch.randn(16, 16)
    nearly_singular = (0.05 + 1e-6 * torch.randn(16, 16)).requires_grad_()

    def step():
        hidden = F.layer_norm(F.gelu(x @ weight), (16,))
        (hidden @ torch.linalg.inv(nearly_singular) / 1e5).softmax(-1).square().sum().backward()

    rows = perturbed(step, pert_mode=mode, fuzz_stage=stage)[1]
    assert re.search(rf"1. Torch.inv, {stage} at \S*test_perturbation.py", caplog.text)
    row = next(row for row in rows if "inv" in row["api_name"])
    assert (row["pert_mode"], row["stage"], row["dtype"], row["shape"]) == (mode, stage, "float32", "(16, 16)")


def test_an_op_that_only_passes_a_change_on_is_not_called_unstable(perturbed, caplog):
    x = torch.linspace(-3, 3, 64).bfloat16()
    assert perturbed(lambda: F.gelu(x), pert_mode="bit_noise")[1]
    assert "0 unstable" in caplog.text and "1 more exceed the limit" in caplog.text


def test_no_change_finds_an_op_that_does_not_repeat(perturbed):
    noise = np.random.default_rng(0)

    @torch.library.custom_op("check_tests::racy_sum", mutates_args=())
    def racy_sum(x: torch.Tensor) -> torch.Tensor:
        return x.sum(0) * (1 + 1e-6 * noise.normal())

    rows = perturbed(lambda: racy_sum(torch.ones(3, 4).exp()), pert_mode="no_change")[1]
    assert [row["api_name"] for row in rows] == ["check_tests.racy_sum.0.forward"]


@pytest.mark.parametrize(
    "overflowing", [lambda x: x * x.pow(2).mean(-1, keepdim=True).rsqrt(), lambda x: F.normalize(x * 100) * 4]
)
def test_fix_cures_an_overflow_in_float16(perturbed, overflowing):
    torch.manual_seed(0)
    x, weight = (torch.randn(4, 16).sign() * 400).half(), torch.randn(3, 16).half()

    def step(dtype=torch.float16):
        leaf = weight.detach().to(dtype).requires_grad_()
        output = F.linear(overflowing(x.to(dtype)), leaf).relu_()
        output.sum().backward()
        return output, leaf.grad

    expected = [part.half() for part in step(torch.float32)]
    assert not torch.allclose(step()[0], expected[0], atol=0.5)
    result, rows = perturbed(step, handler_type="fix")
    torch.testing.assert_close(list(result), expected, atol=0.02, rtol=0.01)
    assert rows


def test_fix_writes_the_result_of_an_in_place_op(perturbed):
    total = torch.ones(4).half()
    x = torch.full((4,), 300.0).half()

    @torch.library.custom_op("check_tests::add_square_", mutates_args=["total"])
    def add_square_(total: torch.Tensor, x: torch.Tensor) -> None:
        total += x * x / 1000

    perturbed(lambda: add_square_(total, x), handler_type="fix")
    assert total.tolist() == [91] * 4


def test_preheating_learns_what_the_cpu_confirms(perturbed):
    x = torch.linspace(1, 4, 32).bfloat16()
    assert len(perturbed(x.exp, 3, pert_mode="bit_noise")[1]) == 3
    assert perturbed(x.exp, 3, pert_mode="bit_noise", if_preheat=True, preheat_step=1)[1] == []


def test_preheating_keeps_the_limit_below_a_ratio_that_the_cpu_contradicts():
    preheat, key = Preheat(steps=1, samples=2), ("Torch.exp", "float32")
    preheat.begin_step()
    assert preheat.limit(key) == 2.05
    preheat.add(key, 1.5, confirmed=True)
    preheat.add(key, 1.2, confirmed=False)
    assert not preheat.wants(key)
    preheat.begin_step()
    assert 1.0002 < preheat.limit(key) < 1.2


def test_an_earlier_runs_rows_are_set_aside(perturbed, tmp_path):
    x = torch.linspace(1, 4, 32).bfloat16()
    assert perturbed(x.exp, pert_mode="bit_noise")[1]
    assert not perturbed(x.exp, pert_mode="no_change")[1]
    assert "bit_noise" in (tmp_path / "earlier" / "free_benchmark.csv").read_text()


@pytest.mark.parametrize(
    "options",
    [
        {"handler_type": "fix", "pert_mode": "add_noise"},
        {"handler_type": "fix", "fuzz_stage": "backward"},
        {"fuzz_device": "cpu"},
        {"pert_mode": "bitnoise"},
    ],
)
def test_options_that_contradict_each_other_are_refused(perturbed, options):
    with pytest.raises(MsprobeError, match=r"fix|fuzz_device|Did you mean 'bit_noise'"):
        perturbed(None, **options)


@given(arrays(st.sampled_from([np.float16, np.float32]), st.integers(1, 8)))
def test_bit_noise_moves_a_value_to_its_neighbour_at_most(values):
    noisy = changes.bit_noise(values)
    with np.errstate(all="ignore"):
        assert np.array_equal(np.nextafter(values, noisy), noisy, equal_nan=True)
    assert (noisy != values)[np.isfinite(values) & (np.abs(values) > 1e-3)].all()


def test_the_ratio_ignores_tiny_values_and_sees_flipped_signs():
    before = np.float32([1e-6, 2.0])
    assert changes.compare(before, np.float32([-3e-6, 1.0]))[:2] == (2.0, False)
    assert changes.compare(before, np.float32([1e-6, -2.0]))[:2] == (np.inf, True)
