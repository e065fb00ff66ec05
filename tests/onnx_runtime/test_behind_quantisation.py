"""A fault outside the quantiser is named in a quantised file as in a plain one."""

import pytest
import torch
from torch import nn

import msprobe
from tests.onnx_runtime.graphs import IDS, Encoder, change_constant, node_named, seeded, traced
from tests.onnx_runtime.test_quantised import dynamic, four_bits


def scale(file):
    change_constant(file, "/blocks/blocks.1/Mul", lambda factor: factor * 1.01)


def activation(file):
    (attribute,) = node_named(file, "/blocks/blocks.0/act/Gelu").attribute
    attribute.s = b"tanh"


def epsilon(file):
    attributes = node_named(file, "/blocks/blocks.0/output/norm/LayerNormalization").attribute
    next(own for own in attributes if own.name == "epsilon").f = 1e-3


def residual(file):
    node = node_named(file, "/blocks/blocks.0/output/Add")
    node.op_type = "Identity"
    del node.input[1]


def other_code(file):
    """Its error is about 1%, and no setting shows it."""
    node = node_named(file, "/blocks/blocks.0/act/Gelu")
    node.op_type, node.domain = "QuickGelu", "com.microsoft"
    del node.attribute[:]
    file.opset_import.add(domain="com.microsoft", version=1)


def named(result):
    return [(cause.module, cause.rule, cause.record) for cause in result.causes]


@pytest.mark.parametrize(
    ("fault", "quantise"),
    [(scale, four_bits), (activation, dynamic), (epsilon, dynamic), (residual, dynamic), (other_code, four_bits)],
)
def test_the_cause_is_that_of_the_plain_file(fault, quantise, tmp_path):
    model = seeded(Encoder)
    fault(file := traced(model, IDS))
    expected = named(msprobe.compare_models(file, model, IDS))
    result = msprobe.compare_models(quantise(file, tmp_path / "model.onnx"), model, IDS)
    assert len(expected) == 1
    assert named(result) == expected, result


def test_the_golden_file_may_be_the_quantised_one(tmp_path):
    model = seeded(Encoder)
    sound = msprobe.compare_models(model, four_bits(traced(model, IDS), tmp_path), IDS)
    assert sound.verdict == "close", sound
    assert "may hide" not in str(sound)
    other_code(file := traced(model, IDS))
    result = msprobe.compare_models(model, four_bits(file, tmp_path), IDS)
    assert [cause.module for cause in result.causes] == ["blocks.0.act"], result


class MaskedAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(32, 96), nn.Linear(32, 32)
        self.sign = None
        """The sign with which the written form adds its mask. None for the fused form."""

    def forward(self, x):
        query, key, value = (part.unflatten(-1, (4, 8)).transpose(1, 2) for part in self.qkv(x).chunk(3, -1))
        mask = torch.full((7, 7), torch.finfo(torch.float32).min).triu(1)
        if self.sign is None:
            mixed = nn.functional.scaled_dot_product_attention(query, key, value, mask)
        else:
            scores = query @ key.transpose(2, 3) * 8**-0.5
            mixed = (scores + mask if self.sign > 0 else scores - mask).softmax(-1) @ value
        return x + self.out(mixed.transpose(1, 2).flatten(2))


@pytest.mark.parametrize("quantise", [lambda file, path: file, dynamic])
@pytest.mark.parametrize("sign", [1, -1])
def test_scores_behind_a_mask_of_the_wrong_sign_excuse_no_error(sign, quantise, tmp_path):
    model = seeded(lambda: nn.Sequential(nn.Embedding(50, 32), MaskedAttention(), MaskedAttention()))
    model[1].sign, model[2].sign = 1, sign
    file = quantise(traced(model, IDS), tmp_path / "model.onnx")
    model[1].sign = model[2].sign = None
    result = msprobe.compare_models(file, model, IDS)
    assert result.verdict == ("close" if sign > 0 else "diverged"), result
    assert [cause.module for cause in result.causes] == ([] if sign > 0 else ["2"]), result
