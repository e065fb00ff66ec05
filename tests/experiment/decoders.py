"""A decoder with grouped heads, in PyTorch or MindSpore, under any names, fused in several ways, and with faults."""

import random
from dataclasses import dataclass, field

import mindspore as ms
import numpy as np
import torch
from torch import nn

WIDTH, HEADS, HEAD, WORDS = 32, 4, 8, 50
IDS = np.random.default_rng(0).integers(WORDS, size=(2, 12))
FAULTS = ("scale", "mask", "softmax", "rotary", "activation", "residual", "embedding")
LAYERS = ("norm1", "q", "k", "v", "qkv", "out", "norm2", "gate", "up", "gate_up", "down")


def opaque_names(seed):
    generator = random.Random(seed)
    return {layer: "".join(generator.choices("abcdefghijmn", k=6)) for layer in LAYERS}


@dataclass
class Design:
    names: dict = field(default_factory=dict)
    shuffle: int | None = None
    """Seeds the order of definitions, and that of the calls which share an input."""
    shared_heads: int = 2
    qkv: tuple | None = None
    """The order of the parts and the number of groups, if it is fused."""
    gate_up: tuple | None = None
    faults: tuple = ()
    bias: bool = True

    def sizes(self):
        shared = self.shared_heads * HEAD
        return {"q": WIDTH, "k": shared, "v": shared, "out": WIDTH, "gate": 2 * WIDTH, "up": 2 * WIDTH}

    def shuffled(self, items, purpose):
        items = list(items)
        if self.shuffle is not None:
            random.Random(f"{self.shuffle}{purpose}").shuffle(items)
        return items


class BlockCode:
    """What the block of each framework has in common."""

    def define(self, design, linear, norm):
        self.design, sizes = design, design.sizes()
        for name, fused in (("qkv", design.qkv), ("gate_up", design.gate_up)):
            if fused:
                sizes[name] = sum(sizes.pop(part) for part in fused[0])
        layers = {name: linear(WIDTH, size) for name, size in sizes.items()}
        layers |= {"norm1": norm(), "norm2": norm(), "down": linear(2 * WIDTH, WIDTH)}
        for name in design.shuffled(layers, "definitions"):
            setattr(self, design.names.get(name, name), layers[name])

    def layer(self, name, x):
        return getattr(self, self.design.names.get(name, name))(x)

    def project(self, x, parts, name, fused):
        order, groups = fused or ((), 1)
        found = {part: self.layer(part, x) for part in self.design.shuffled(parts, "calls") if part not in order}
        if fused:
            runs, start = self.layer(name, x).reshape(*x.shape[:2], groups, -1), 0
            for part in order:
                size = self.design.sizes()[part] // groups
                found[part], start = runs[..., start : start + size].reshape(*x.shape[:2], -1), start + size
        return [found[part] for part in parts]

    def compute(self, x, ops, tensor):
        design, (batch, tokens, _) = self.design, x.shape
        parts = self.project(self.layer("norm1", x), "qkv", "qkv", design.qkv)
        q, k, v = (part.reshape(batch, tokens, -1, HEAD).swapaxes(1, 2) for part in parts)
        k, v = (ops.cat([part] * (HEADS // design.shared_heads), 1) for part in (k, v))
        angles = np.arange(tokens)[:, None] * 1000.0 ** -np.linspace(0, 1, HEAD // 2)
        cos, sin = tensor(np.cos(angles).astype(np.float32)), tensor(np.sin(angles).astype(np.float32))
        halves = [slice(0, None, 2), slice(1, None, 2)] if "rotary" in design.faults else [slice(4), slice(4, None)]
        pairs = ([part[..., half] for half in halves] for part in (q, k))
        q, k = (ops.cat([a * cos - b * sin, b * cos + a * sin], -1) for a, b in pairs)
        scores = ops.matmul(q, k.swapaxes(-1, -2)) * (1.0 if "scale" in design.faults else HEAD**-0.5)
        if "mask" not in design.faults:
            scores = scores + tensor(np.triu(np.full((tokens, tokens), -1e4, np.float32), 1))
        mixed = ops.matmul(ops.softmax(scores, -2 if "softmax" in design.faults else -1), v)
        attended = self.layer("out", mixed.swapaxes(1, 2).reshape(batch, tokens, WIDTH))
        x = attended if "residual" in design.faults else x + attended
        gate, up = self.project(self.layer("norm2", x), ("gate", "up"), "gate_up", design.gate_up)
        if "gate" in design.faults:
            gate, up = up, gate
        activated = ops.relu(gate) if "activation" in design.faults else gate * ops.sigmoid(gate)
        return x + self.layer("down", activated * up)


class Block(nn.Module, BlockCode):
    def __init__(self, design):
        super().__init__()
        self.define(design, lambda *sizes: nn.Linear(*sizes, bias=design.bias), lambda: nn.LayerNorm(WIDTH))

    def forward(self, x):
        return self.compute(x, torch, lambda array: torch.from_numpy(array).to(x.dtype))


class Decoder(nn.Module):
    def __init__(self, design, depth=2):
        super().__init__()
        self.design = design
        self.tokens, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS)
        self.stack = design.names.get("layers", "layers")
        setattr(self, self.stack, nn.Sequential(*(Block(design) for _ in range(depth))))
        for parameter in self.parameters():  # so that no two norms are alike
            parameter.data += 0.02 * torch.randn_like(parameter)

    def forward(self, ids):
        return self.head(getattr(self, self.stack)(self.tokens(ids) * (5 if "embedding" in self.design.faults else 1)))


class BlockCell(ms.nn.Cell, BlockCode):
    def __init__(self, design):
        super().__init__()
        norm = lambda: ms.nn.LayerNorm((WIDTH,), epsilon=1e-5)  # noqa: E731
        self.define(design, lambda *sizes: ms.nn.Dense(*sizes, has_bias=design.bias), norm)

    def construct(self, x):
        return self.compute(x, ms.ops, ms.Tensor)


class DecoderCell(ms.nn.Cell):
    def __init__(self, design, depth=2):
        super().__init__()
        self.design = design
        self.table, self.logits = ms.nn.Embedding(WORDS, WIDTH), ms.nn.Dense(WIDTH, WORDS)
        self.cells_in_turn = ms.nn.SequentialCell([BlockCell(design) for _ in range(depth)])

    def construct(self, ids):
        return self.logits(self.cells_in_turn(self.table(ids) * (5 if "embedding" in self.design.faults else 1)))


def error_once_mended(port, golden):
    """How far the outputs are apart without the port's faults: only rounding, if the weights are in their places."""
    port.design.faults = ()
    ours, theirs = _output(port), _output(golden)
    return np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)


def _output(model):
    if isinstance(model, ms.nn.Cell):
        return model(ms.Tensor(IDS)).asnumpy()
    return model(torch.tensor(IDS)).detach().float().numpy()
