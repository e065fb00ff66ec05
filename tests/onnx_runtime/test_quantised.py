"""Files from onnxruntime.quantization."""

import numpy as np
import onnx
import pytest
import torch
from onnx import numpy_helper
from onnxruntime import quantization
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from torch import nn

import msprobe
from tests.onnx_runtime.graphs import IDS, Encoder, change_constant, seeded, traced

IMAGES = torch.randn(2, 3, 8, 8, generator=torch.Generator().manual_seed(0))


class Batches(list):
    def get_next(self):
        return self.pop() if self else None


def convolutions():
    return nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, 16, 3), nn.ReLU(), nn.Conv2d(16, 8, 3))


def dynamic(file, path):
    quantization.quantize_dynamic(file, path, weight_type=quantization.QuantType.QUInt8)
    return onnx.load(path)


def static(file, path):
    quantization.quantize_static(file, path, Batches([{"x": IMAGES.numpy()}]), per_channel=True, reduce_range=True)
    return onnx.load(path)


def four_bits(file, path):
    quantiser = MatMulNBitsQuantizer(file, block_size=16)
    quantiser.process()
    return quantiser.model.model


@pytest.mark.parametrize(
    ("quantise", "kind", "inputs", "layer", "node"),
    [
        (dynamic, Encoder, IDS, "blocks.1.up", "/blocks/blocks.1/up/MatMul"),
        (four_bits, Encoder, IDS, "blocks.1.up", "/blocks/blocks.1/up/MatMul"),
        (dynamic, convolutions, IMAGES, "2", "/2/Conv"),
        (static, convolutions, IMAGES, "2", "/2/Conv"),
    ],
)
def test_a_sound_file_is_close_and_a_wrong_scale_is_named(quantise, kind, inputs, layer, node, tmp_path):
    model = seeded(kind)
    file = traced(model, inputs, input_names=["x"])
    (weight,) = [own.input[1] for own in file.graph.node if own.name == node]
    file = quantise(file, tmp_path / "model.onnx")
    result = msprobe.compare_models(file, model, inputs)
    assert result.verdict == "close", result
    (scale,) = [own for own in file.graph.initializer if own.name in (f"{weight}_scale", f"{weight}_scales")]
    scale.CopyFrom(numpy_helper.from_array(np.asarray(numpy_helper.to_array(scale) * np.float32(1.2)), scale.name))
    result = msprobe.compare_models(file, model, inputs)
    assert [(cause.module, cause.rule) for cause in result.causes[:1]] == [(layer, "quantiser")], result


class WithClassToken(nn.Module):
    """The token is twenty times smaller than the patches, until the norm scales it up."""

    def __init__(self):
        super().__init__()
        self.patches, self.norm, self.head = nn.Conv2d(3, 32, 2, 2), nn.LayerNorm(32), nn.Linear(32, 8)
        self.token, self.positions = nn.Parameter(torch.zeros(2, 1, 32)), nn.Parameter(torch.zeros(17, 32))

    def forward(self, images):
        patches = self.patches(images).flatten(2).transpose(1, 2)
        return self.head(self.norm(torch.cat([self.token, 4 * patches], 1) + self.positions))


@pytest.mark.parametrize("epsilon", [1e-5, 1e-2])
def test_a_norm_may_scale_up_the_steps_of_a_small_row(epsilon, tmp_path):
    model = seeded(WithClassToken)
    model.norm.eps = epsilon
    file = static(traced(model, IMAGES, input_names=["x"]), tmp_path / "model.onnx")
    model.norm.eps = 1e-5
    result = msprobe.compare_models(file, model, IMAGES)
    assert result.verdict == ("close" if epsilon == 1e-5 else "diverged"), result
    assert {cause.module for cause in result.causes} <= {"norm"}


def test_a_wrong_attention_is_named_though_its_error_is_within_the_noise(tmp_path):
    class Dividing(nn.Module):
        def forward(self, queries, keys, values):
            return torch.softmax(queries @ keys.transpose(-1, -2) / 4, -1) @ values

    class Fused(nn.Module):
        def forward(self, queries, keys, values):
            return nn.functional.scaled_dot_product_attention(queries, keys, values, scale=0.25)

    class Attention(nn.Module):
        def __init__(self, kind):
            super().__init__()
            self.query, self.key, self.core = nn.Linear(8, 8), nn.Linear(8, 8), kind()

        def forward(self, x):
            return self.core(self.query(x), self.key(x), x)

    golden, file = seeded(Attention, Fused), traced(seeded(Attention, Dividing), IMAGES)
    faulty = change_constant(traced(seeded(Attention, Dividing), IMAGES), "/core/Div", lambda divisor: 4.04)
    assert msprobe.compare_models(dynamic(file, tmp_path / "sound.onnx"), golden, IMAGES).verdict == "close"
    (cause,) = msprobe.compare_models(dynamic(faulty, tmp_path / "faulty.onnx"), golden, IMAGES).causes
    assert (cause.module, cause.rule) == ("core", "attention_scale")
