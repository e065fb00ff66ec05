"""PyTorch's own encoder against one written by hand, with other names, other nesting and separate projections."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from msprobe import compare

WIDTH, HEADS = 32, 4


def copied(layer, source):
    layer.load_state_dict(source if isinstance(source, dict) else source.state_dict())
    return layer


class Attention(nn.Module):
    def __init__(self, source):
        super().__init__()
        parts = zip(source.in_proj_weight.chunk(3), source.in_proj_bias.chunk(3))
        self.q, self.k, self.v = (copied(nn.Linear(WIDTH, WIDTH), {"weight": w, "bias": b}) for w, b in parts)
        self.o = copied(nn.Linear(WIDTH, WIDTH), source.out_proj)
        self.divisor = (WIDTH // HEADS) ** 0.5

    def forward(self, x):
        q, k, v = (part(x).unflatten(-1, (HEADS, -1)).transpose(1, 2) for part in (self.q, self.k, self.v))
        return self.o(((q @ k.mT / self.divisor).softmax(-1) @ v).transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, source):
        super().__init__()
        self.mix = Attention(source.self_attn)
        self.first, self.second = (copied(nn.LayerNorm(WIDTH), norm) for norm in (source.norm1, source.norm2))
        up, down = copied(nn.Linear(WIDTH, 64), source.linear1), copied(nn.Linear(64, WIDTH), source.linear2)
        self.ffn = nn.Sequential(up, nn.GELU(), down)

    def forward(self, x):
        x = self.first(x + self.mix(x))
        return self.second(x + self.ffn(x))


@pytest.fixture
def models():
    layers = [nn.TransformerEncoderLayer(WIDTH, HEADS, 64, 0.0, F.gelu, batch_first=True) for _ in range(3)]
    head = nn.Linear(WIDTH, 8)
    return nn.Sequential(*map(Block, layers), copied(nn.Linear(WIDTH, 8), head)), nn.Sequential(
        nn.Sequential(*layers), head
    )


FAULTS = {
    None: lambda model: None,
    "1.mix": lambda model: setattr(model[1].mix, "divisor", 0.3),
    "1.second": lambda model: setattr(model[1].second, "eps", 1e-3),
    "0.ffn.1": lambda model: model[0].ffn.__setitem__(1, nn.ReLU()),
    "2.ffn.2": lambda model: model[2].ffn[2].weight.data.mul_(1.5),
}


@pytest.mark.parametrize("level", ["L0", "L1", "mix"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_rewrite_is_close_and_its_fault_is_the_only_cause(record, models, level, dtype):
    rewritten, original = models
    batch = torch.randn(2, 12, WIDTH)
    golden = record(original, batch, level=level)
    found = {}
    for module, plant in FAULTS.items():
        model = copy.deepcopy(rewritten).to(dtype)
        plant(model)
        result = compare(record(model, batch.to(dtype), level=level), golden)
        found[module] = [cause.module for cause in result.causes] or result.verdict
    assert found == {module: [module] if module else "close" for module in FAULTS}
