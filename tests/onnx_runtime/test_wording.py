"""A verdict claims only what was compared."""

import numpy as np
import pytest
import torch
from torch import nn

import msprobe
from msprobe_core.quantisation.grids import find_grid
from tests.onnx_runtime.graphs import IDS, seeded, traced


def test_an_outlier_does_not_make_int8_narrower():
    codes = np.random.default_rng(0).integers(-6, 7, (32, 64))
    codes[0, 0] = 127
    assert str(find_grid(codes.astype(np.float32) * 0.013)) == "int8 per tensor"


class Positions(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(50, 16)
        self.register_buffer("table", torch.arange(20))

    def forward(self, ids):
        return self.embed(self.table[ids % 20])


def test_a_changed_table_is_not_said_to_be_equal():
    model, changed = seeded(Positions), seeded(Positions)
    changed.table += 2
    result = msprobe.compare_models(traced(changed, IDS), model, IDS)
    assert result.verdict == "diverged"
    assert "go in are equal" not in str(result), result
    assert "a stored tensor that goes in differs" in result.causes[0].message, result
    assert result.causes[0].input_error > 0.1
    assert "so only later values are compared" in str(result)


class Padded(nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.embed, self.factor = nn.Embedding(50, 32), factor

    def forward(self, ids, attention_mask):
        real = attention_mask[..., None].float()
        return (self.embed(ids) * (real + self.factor * (1 - real)) * real).sum(1)


@pytest.mark.parametrize(("factor", "is_said"), [(2.000002, False), (3.0, True)])
def test_padded_positions_are_said_to_differ_only_beyond_rounding(factor, is_said):
    inputs = {"ids": IDS, "attention_mask": (torch.arange(7) < torch.tensor([[7], [3]])).long()}
    file = traced(seeded(Padded, factor), *inputs.values(), input_names=list(inputs))
    result = msprobe.compare_models(file, seeded(Padded, 2.0), inputs)
    assert ("padded positions differ" in str(result)) == is_said, result
