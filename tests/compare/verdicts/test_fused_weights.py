"""The gradient and the update of a weight that the golden run has in parts, or transposed."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.compare.verdicts.runs import CLEAR, DIVERGED, X, Y, both, expect, record


class Gate(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k = nn.Linear(16, 16), nn.Linear(16, 16)

    def forward(self, x):
        return self.q(x) * self.k(x)


class Fused(nn.Module):
    def __init__(self, gate, layout):
        super().__init__()
        self.layout, self.qk = layout, nn.Linear(16, 32)
        for name in ("weight", "bias"):
            parts = torch.stack([getattr(gate.q, name), getattr(gate.k, name)], int(layout == "interleaved"))
            getattr(self.qk, name).data = parts.flatten(0, 1).detach()
        if layout == "transposed":
            self.qk = Transposed(self.qk)

    def forward(self, x):
        y = self.qk(x)
        return y[:, ::2] * y[:, 1::2] if self.layout == "interleaved" else torch.mul(*y.chunk(2, -1))


class Transposed(nn.Module):
    def __init__(self, linear):
        super().__init__()
        self.weight, self.bias = nn.Parameter(linear.weight.detach().T.contiguous()), linear.bias

    def forward(self, x):
        return torch.addmm(self.bias, x, self.weight)


def train(layout, tamper=None, name="weight", level="mix", updates=True, autocast=False, rate=0.01):
    def run(folder, is_target):
        model = nn.Sequential(nn.Linear(16, 16), Gate(), nn.Linear(16, 8))
        if is_target:
            model[1] = Fused(model[1], layout)
            if tamper:
                getattr(model[1].qk, name).register_hook(tamper)
        groups = [{"params": layer.parameters(), "lr": 0.01} for layer in model]
        groups[1]["lr"] = rate if is_target else 0.01
        optimizer = torch.optim.AdamW(groups)

        def step():
            with torch.autocast("cpu", enabled=autocast and is_target):
                F.mse_loss(model(X).float(), Y).backward()
            if updates:
                optimizer.step()

        record(folder, model, step, level=level)

    both(run)


LAYOUTS = pytest.mark.parametrize("layout", ["concatenated", "interleaved", "transposed"])


@LAYOUTS
@pytest.mark.parametrize("level", ["L0", "L1", "mix"])
def test_a_negated_gradient(layout, level):
    train(layout, torch.neg, level=level)
    expect(DIVERGED, at=["1.qk"], says="gradient of 1.qk.weight .* 1.q.weight, 1.k.weight")


@pytest.mark.parametrize(
    "options",
    [
        {"tamper": lambda gradient: gradient.roll(16, 0)},
        {"tamper": lambda gradient: gradient.roll(16, 0), "autocast": True},
        {"tamper": torch.neg, "autocast": True},
        {"tamper": torch.neg, "name": "bias"},
        {"tamper": torch.neg, "updates": False},
        {"tamper": lambda gradient: gradient * 1.01},
        {"rate": 0.011},
    ],
)
def test_other_faults_of_a_fused_weight(options):
    train("concatenated", **options)
    expect(DIVERGED, at=["1.qk"])


@LAYOUTS
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("updates", [False, True])
def test_a_healthy_fusion_is_clear(layout, autocast, updates):
    train(layout, autocast=autocast, updates=updates)
    expect(CLEAR)
