"""A fused projection against separate ones, with a fault before it, in it or after it."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from msprobe import compare


class Attention(nn.Module):
    def __init__(self, widths, is_fused, scale=0.25, factor=1.0):
        super().__init__()
        torch.manual_seed(0)
        self.widths, self.scale, self.factor = widths, scale, factor
        parts = {name: nn.Linear(16, width) for name, width in zip("qkv", widths)}
        if is_fused:
            fused = nn.Linear(16, sum(widths))
            for name, parameter in fused.named_parameters():
                parameter.data = torch.cat([getattr(part, name).data for part in parts.values()])
            parts = {"qkv": fused}
        self.layers = nn.ModuleDict(parts)

    def forward(self, x):
        x = x * self.factor
        parts = [layer(x) for layer in self.layers.values()]
        parts = parts if len(parts) > 1 else parts[0].split(self.widths, -1)
        q, k, v = (part.unflatten(-1, (-1, 4)).transpose(1, 2) for part in parts)
        return functional.scaled_dot_product_attention(q, k, v, scale=self.scale, enable_gqa=True)


def causes(record, target, golden, level="mix"):
    batch = torch.randn(2, 6, 16)
    return compare(*(record(model, batch, level=level) for model in (target, golden)), workers=1).causes


@pytest.mark.parametrize("is_fused", [True, False])
@pytest.mark.parametrize("widths, level", [((16, 16, 16), "mix"), ((32, 4, 4), "mix"), ((32, 4, 4), "L0")])
@pytest.mark.parametrize("fault", [{"scale": 1.0}, {"factor": 1.01}])
def test_a_right_projection_is_no_cause(record, is_fused, widths, level, fault):
    found = causes(record, Attention(widths, is_fused, **fault), Attention(widths, not is_fused), level)
    assert [cause.module for cause in found] == [""], found
    if "scale" in fault and level == "mix":
        assert "scale" in found[0].message


@pytest.mark.parametrize("name, words", [("weight", "the weights"), ("bias", "the biases")])
def test_a_wrong_projection_is_the_cause(record, name, words):
    target = Attention((32, 4, 4), True)
    getattr(target.layers.qkv, name).data[32:] *= 1.5
    (cause,) = causes(record, target, Attention((32, 4, 4), False))
    assert cause.module == "layers.qkv"
    assert f"{words} have a norm of" in cause.message
