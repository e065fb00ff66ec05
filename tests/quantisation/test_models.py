"""Quantised models against their originals: live, and from plain dumps."""

import copy

import pytest
import torch
from torch import nn
from torch.ao import quantization as ao

import msprobe
from benchmarks.quantisation.layers import Packed
from benchmarks.quantisation.trials import compare, record, scores

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.act, self.down = nn.LayerNorm(64), nn.Linear(64, 96), nn.GELU(), nn.Linear(96, 64)
        nn.init.normal_(self.norm.bias, std=0.3)

    def forward(self, x):
        return x + self.down(self.act(self.up(self.norm(x))))


class FakeQuantised(nn.Linear):
    def forward(self, x):
        step, scales = x.abs().max().clamp(min=1e-9) / 127, self.weight.abs().amax(1, keepdim=True) / 7
        return nn.functional.linear((x / step).round() * step, (self.weight / scales).round() * scales, self.bias)


@pytest.fixture
def golden():
    torch.manual_seed(0)
    return nn.Sequential(Block(), Block()).eval()


def inputs(*shape):
    return {"input": torch.randn(shape or (2, 16, 64), generator=torch.Generator().manual_seed(1))}


def packed(model, **options):
    model = copy.deepcopy(model)
    for path, layer in list(model.named_modules()):
        if isinstance(layer, nn.Linear):
            model.set_submodule(path, Packed(layer, **{"group": 32, **options}))
    return model


def only_cause(result):
    (cause,) = result.causes
    return cause.module, cause.message


def test_a_sample_of_the_benchmark():
    found = list(scores("small-llama", ["int4-smoothed", "ao-dynamic"], ["models"], bugs=1, seed=0))
    found += scores("small-gpt2", ["int4-compensated", "fake-float8"], ["statistics"], bugs=1, seed=0)
    assert len(found) == 8 and all(score.is_right for score in found), found


@pytest.mark.parametrize("way", ["models", "statistics-L0", "tensor"])
def test_a_sound_model_is_close_and_a_wrong_zero_point_is_named(golden, way):
    target = packed(golden)
    result = compare(target, golden, inputs(), way)
    assert result.verdict == "close" and "int4 in groups of 32, in 4 layers; that moves the outputs by" in str(result)
    target[1].up.zeros += 1
    result = compare(target, golden, inputs(), way)
    assert only_cause(result) == ("1.up", "its zero point is off: its weights lie 1.0 steps below the golden ones")


def test_a_fault_far_below_the_noise_of_the_grids_is_found(golden):
    target = packed(golden)
    target[1].norm.register_forward_hook(lambda module, args, output: output * 1.001)
    assert only_cause(compare(target, golden, inputs(), "models"))[0] == "1.norm"
    target = packed(golden)
    target[1].norm.weight.data[::8] *= 1.01
    assert only_cause(compare(target, golden, inputs(), "statistics"))[0] == "1.norm"
    target = packed(golden)
    target[1].up.register_forward_hook(lambda module, args, output: output * 1.01)
    assert "from its own weight" in only_cause(compare(target, golden, inputs(), "statistics"))[1]


def test_a_lone_quantised_layer_and_a_lost_bias_are_reported(golden):
    target = copy.deepcopy(golden)
    target[1].up = Packed(target[1].up)
    assert "it alone is quantised" in only_cause(compare(target, golden, inputs(), "statistics"))[1]
    target = packed(golden)
    target[0].down.bias = None
    assert only_cause(compare(target, golden, inputs(), "statistics")) == ("0.down", "it lacks the bias")


@pytest.mark.parametrize(("power", "scales_bias"), [(1, True), (1, False), (0.7, True)])
def test_moved_scales_must_be_undone(golden, power, scales_bias):
    target, factors = copy.deepcopy(golden), 0.4 + 2 * torch.rand(64)
    target[1].norm.weight.data /= factors
    target[1].norm.bias.data /= factors if scales_bias else 1
    target[1].up.weight.data *= factors**power
    result = compare(packed(target), golden, inputs(), "models")
    if power == 1 and scales_bias:
        assert result.verdict == "close"
    else:
        assert "1.norm does not undo the scales" in only_cause(result)[1]


def test_fake_quantisation_that_shows_only_in_the_calls(golden):
    target = copy.deepcopy(golden)
    for layer in target.modules():
        if isinstance(layer, nn.Linear):
            layer.__class__ = FakeQuantised
    result = compare(target, golden, inputs(), "models")
    assert result.verdict == "close" and "int4 per channel with dynamic int8 inputs" in str(result)


def test_two_quantised_models_are_compared_by_the_coarser_grid(golden):
    assert compare(packed(golden), packed(golden, bits=8), inputs(), "models").verdict == "close"
    assert compare(packed(golden), packed(golden), inputs(), "statistics").verdict == "identical"


class Stubbed(nn.Sequential):
    def forward(self, input):
        *layers, (quantise, dequantise) = self
        input = quantise(input)
        for layer in layers:
            input = layer(input)
        return dequantise(input)


@pytest.mark.parametrize("way", ["models", "statistics"])
def test_static_activations_with_a_folded_norm(way):
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 16, 3, groups=16), nn.Flatten()
    golden, image = nn.Sequential(*layers).eval(), inputs(4, 3, 12, 12)
    nn.init.uniform_(golden[1].weight, 0.5, 2)
    target = Stubbed(*copy.deepcopy(golden), nn.ModuleList([ao.QuantStub(), ao.DeQuantStub()])).eval()
    target.qconfig = ao.QConfig(ao.default_observer, ao.default_per_channel_weight_observer)
    ao.prepare(ao.fuse_modules(target, ["0", "1", "2"], inplace=True), inplace=True)(**image)
    target = ao.convert(target)
    assert compare(target, golden, image, way).verdict == "close"
    if way == "models":
        golden[1].weight.data *= 0.97
        assert "times the golden one" in only_cause(compare(target, golden, image, way))[1]
        golden[1].weight.data /= 0.97
    target[5][0].scale /= 8
    module, message = only_cause(compare(target, golden, image, way))
    assert module == "5.0" and "its output is clipped" in message


def test_recording_leaves_a_quantised_layer_as_it_was(golden, tmp_path):
    golden.train()[0].up.qconfig = ao.get_default_qat_qconfig("x86")
    recorded = ao.prepare_qat(golden)
    plain = copy.deepcopy(recorded)
    record(recorded, inputs(), tmp_path, "statistics", "mix")
    plain(**inputs())
    assert all(map(torch.equal, recorded.state_dict().values(), plain.state_dict().values()))
    text = next(tmp_path.glob("*/*/dump.json")).read_text()
    assert text.count('"quantised":') == 1


def test_a_runtime_hands_over_a_quantised_layer(tmp_path):
    from msprobe_core.record.building.quantised import Quantiser, Steps

    x, weight = torch.randn(2, 64, 64, generator=torch.Generator().manual_seed(0)).numpy()
    step, scale = x.ptp() / 255, abs(weight).max() / 127
    for name, shift in (("golden", None), ("sound", 0), ("wrong", 1)):
        with msprobe.DumpBuilder(tmp_path / name) as dump:
            if shift is None:
                dump.add_call("", "Linear", x, x @ weight.T, {"weight": weight})
            else:
                own, quantiser = ((weight / scale).round() + shift) * scale, Quantiser(8, Steps.dynamic(8))
                dump.add_call("", "Linear", x, (x / step).round() * step @ own.T, {"weight": own}, quantised=quantiser)
    assert msprobe.compare(tmp_path / "sound", tmp_path / "golden").verdict == "close"
    assert "zero point" in only_cause(msprobe.compare(tmp_path / "wrong", tmp_path / "golden"))[1]


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up = nn.Linear(64, 64, bias=False), nn.Linear(64, 64, bias=False)

    def forward(self, input):
        return self.gate(input) * self.up(input)


class FusedGate(nn.Module):
    def __init__(self, gated):
        super().__init__()
        layer = nn.Linear(64, 128, bias=False)
        layer.weight.data = torch.cat([gated.up.weight, gated.gate.weight]).data
        self.both = Packed(layer)

    def forward(self, input):
        up, gate = self.both(input).chunk(2, -1)
        return gate * up


def test_a_fused_layer_is_held_to_the_weights_of_its_parts():
    torch.manual_seed(0)
    target = FusedGate(golden := Gated())
    assert compare(target, golden, inputs(), "models").verdict == "close"
    target.both.zeros += 1
    assert "zero point" in only_cause(compare(target, golden, inputs(), "models"))[1]


class SpeltGelu(nn.Module):
    def forward(self, x):
        return x * (1 + torch.erf(x / 2**0.5)) / 2


def test_another_activation_shows_behind_the_noise(golden):
    target = packed(golden, bits=3)
    golden[1].act = SpeltGelu()
    assert compare(target, golden, inputs(), "statistics").verdict == "close"
    target[1].act = nn.SiLU()
    assert only_cause(compare(target, golden, inputs(), "statistics"))[0] == "1.act"


def test_columns_that_round_to_zero_excuse_no_other_weight(golden):
    golden[1].up.weight.data[:, ::4] *= 0.05
    target = packed(golden)
    target[1].norm.weight.data[1::8] *= 1.01
    assert only_cause(compare(target, golden, inputs(), "models"))[0] == "1.norm"
