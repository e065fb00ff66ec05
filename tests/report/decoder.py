"""A small decoder, and the variants of it that the tests of the page compare."""

import copy
import math

import torch
from torch import nn

from msprobe import compare_models
from msprobe.pytorch import PrecisionDebugger

TOKENS = torch.randint(20, (2, 12), generator=torch.Generator().manual_seed(0))


class Block(nn.Module):
    has_sigmoid = False

    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(16), nn.Linear(16, 16), nn.Linear(16, 16)

    def forward(self, x):
        hidden = self.up(self.norm(x))
        if self.has_sigmoid:
            return x + self.down(torch.sigmoid(hidden))
        return x + self.down(torch.tanh(hidden))


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.blocks = nn.Embedding(20, 16), nn.Sequential(Block(), Block(), Block())

    def forward(self, ids):
        x = self.blocks(self.embed(ids))
        scores = (x @ x.mT / 16).masked_fill(torch.ones(12, 12, dtype=torch.bool).triu(1), -math.inf)
        return scores.softmax(-1) @ x


def spoil(module, inputs, output):
    """Channel 3 of the second sequence, from position 5 on, and most at position 9."""
    change = torch.zeros_like(output)
    change[1, 5:, 3], change[1, 9, 3] = 0.5, 2.0
    return output + change


def build(variant):
    torch.manual_seed(0)
    model = Decoder()
    if "spoilt" in variant:
        model.blocks[1].up.register_forward_hook(spoil)
    if "three" in variant:
        model.blocks[0].norm.eps = 1e-2
        model.blocks[1].has_sigmoid = True
        model.blocks[2].down.weight.data[5] *= 8
    return model.bfloat16() if "bfloat16" in variant else model


def record(folder, variant):
    """`variant` is some of the words that `build` knows, `tensor` for saved tensors, and `twice` for two steps."""
    if not (folder / variant).exists():
        model, task = build(variant), "tensor" if "tensor" in variant else "statistics"
        debugger = PrecisionDebugger(dump_path=folder / variant, level="mix", task=task)
        for _ in range(1 + ("twice" in variant)):
            debugger.start(model=model)
            model(TOKENS).square().mean().backward()
            debugger.stop()
            debugger.step()
            model.zero_grad()
    return folder / variant


def decode_and_score(out):
    """Four tokens are decoded at a temperature of 0.5, and scored at 1. Gives both runs' log-probabilities."""
    found, text = [], TOKENS[:, :8]

    def decode(model, text):
        logits = [model(text[:, start:end])[:, -1] for start, end in ((0, 4), (4, 5), (5, 6), (6, 7))]
        logs = [(row / 0.5).log_softmax(-1).gather(-1, text[:, at, None]) for at, row in enumerate(logits, 4)]
        found.append(torch.cat(logs, 1))
        return found[-1]

    def score(model, text):
        found.append(model(text)[:, 3:-1].log_softmax(-1).gather(-1, text[:, 4:, None])[..., 0])
        return found[-1]

    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(20, 16), Block(), nn.Linear(16, 20))
    compare_models(model, copy.deepcopy(model), text, call=(decode, score), out=out)
    return found[0].detach(), found[1].detach()
