"""Small PyTorch runs, recorded once for all tests of the page."""

import torch
from torch import nn

from msprobe.pytorch import PrecisionDebugger

HOSTILE = '</script><img src=x onerror=alert(1)>层"&amp;'


class Block(nn.Module):
    def __init__(self, eps):
        super().__init__()
        self.norm, self.mix = nn.LayerNorm(8, eps=eps), nn.Linear(8, 8)

    def forward(self, x):
        return x + self.mix(self.norm(x)).tanh()


class Stack(nn.Module):
    """`fault` is the block with a wrong epsilon, and `spell` runs after the first block."""

    def __init__(self, depth=3, fault=None, spell=None):
        super().__init__()
        self.blocks = nn.ModuleList(Block(0.1 if place == fault else 1e-5) for place in range(depth))
        self.spell = spell or (lambda x: x)

    def forward(self, x):
        for place, block in enumerate(self.blocks):
            x = self.spell(block(x)) if place == 0 else block(x)
        return x.square().sum()


class Hostile(nn.Module):
    def __init__(self, eps):
        super().__init__()
        self.add_module(HOSTILE, nn.LayerNorm(8, eps=eps))
        self.caption = HOSTILE

    def forward(self, x):
        img = 1
        return getattr(self, HOSTILE)(x).square().sum() * (0 <img> 0)  # fmt: skip


def record(folder, build, rows=4, steps=1, rate=0.1, **options):
    torch.manual_seed(0)
    model, x = build(), torch.randn(rows, 8)
    optimizer = torch.optim.SGD(model.parameters(), lr=rate)
    debugger = PrecisionDebugger(dump_path=folder, level="mix", **options)
    for _ in range(steps):
        debugger.start(model=model)
        model(x).backward()
        if steps > 1:
            optimizer.step()
        debugger.stop()
        debugger.step()
        optimizer.zero_grad()


def record_all(folder):
    record(folder / "golden", Stack, task="tensor")
    record(folder / "epsilon", lambda: Stack(fault=1), task="tensor")
    record(folder / "nan", lambda: Stack(spell=torch.log), task="tensor")
    record(folder / "structure", Stack, task="structure")
    record(folder / "empty", Stack, rows=0)
    record(folder / "slow", Stack, steps=2, rate=0.001)
    record(folder / "fast", Stack, steps=2, rate=0.002)
    record(folder / "deep-golden", lambda: Stack(depth=260))
    record(folder / "deep", lambda: Stack(depth=260, fault=130))
    record(folder / "<b>目标", lambda: Hostile(0.1), task="tensor")
    record(folder / "<i>标杆", lambda: Hostile(1e-5), task="tensor")


def record_with_adam(folder, has_fault):
    """Three steps. The epsilon of block 1 is wrong from step 1 on."""
    torch.manual_seed(0)
    model, x = Stack(), torch.randn(4, 8)
    optimizer = torch.optim.Adam(model.parameters())
    debugger = PrecisionDebugger(dump_path=folder, level="mix")
    for step in range(3):
        model.blocks[1].norm.eps = 0.1 if has_fault and step else 1e-5
        debugger.start(model=model)
        model(x).backward()
        optimizer.step()
        debugger.stop()
        debugger.step()
        optimizer.zero_grad()
    return folder


def record_nan_in_adam(folder):
    """Without an epsilon, a gradient of 0 is divided by 0."""
    model = nn.Linear(4, 4)
    optimizer = torch.optim.Adam(model.parameters(), eps=0)
    with PrecisionDebugger(dump_path=folder, level="mix", model=model):
        model(torch.zeros(2, 4)).sum().backward()
        optimizer.step()
