"""Two tiny models and their training. The target sums in another order, and may have a fault from some step on."""

import math
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional as F

from msprobe.pytorch import PrecisionDebugger

WIDTH, VOCABULARY, STEPS = 32, 40, 300
FAULTS = {
    "state": "optimizer_state",
    "schedule": "optimizer_setting",
    "batch": "input_data",
    "gradient": "received_gradient",
    "kernel": "loss received_gradient",
}
"""With the rules that name each rightly."""


@dataclass(frozen=True)
class Training:
    model: str
    precision: str
    """`float32`, `autocast` for bfloat16 over float32 weights, or `bfloat16` throughout."""
    ranks: int = 1
    seed: int = 0
    is_target: bool = False
    fault: str = ""
    fault_step: int = STEPS
    steps: int = STEPS


class Dense(nn.Linear):
    splits = drops_tail = False

    def forward(self, x):
        if self.drops_tail:  # a kernel that leaves out the last, partial tile
            return F.linear(x[..., :-8], self.weight[:, :-8], self.bias)
        if self.splits:
            return F.linear(x[..., :8], self.weight[:, :8], self.bias) + F.linear(x[..., 8:], self.weight[:, 8:])
        return super().forward(x)


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm, self.qkv = nn.Embedding(VOCABULARY, WIDTH), nn.LayerNorm(WIDTH), Dense(WIDTH, 3 * WIDTH)
        self.up, self.down, self.head = Dense(WIDTH, 2 * WIDTH), Dense(2 * WIDTH, WIDTH), Dense(WIDTH, VOCABULARY)

    def forward(self, ids):
        x = self.embed(ids)
        x = x + F.scaled_dot_product_attention(*self.qkv(self.norm(x)).chunk(3, -1), is_causal=True)
        return self.head(x + self.down(F.gelu(self.up(x))))

    @staticmethod
    def batch(generator):
        ids = torch.randint(3, (4, 17), generator=generator).cumsum(1) * 7 % VOCABULARY
        return ids[:, :-1], ids[:, 1:]

    def optimizer(self):
        return torch.optim.AdamW(self.parameters(), 2e-3)


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down, self.head = Dense(WIDTH, 2 * WIDTH), Dense(2 * WIDTH, WIDTH), Dense(WIDTH, 8)

    def forward(self, x):
        return self.head(self.down(self.up(x.to(self.up.weight.dtype)).relu()).relu())

    @staticmethod
    def batch(generator):
        x = torch.randn(64, WIDTH, generator=generator)
        return x, (x[:, :8] + x[:, 8:16].abs()).argmax(1)

    def optimizer(self):
        return torch.optim.SGD(self.parameters(), 0.03, momentum=0.9)


MODELS = {"decoder": Decoder, "classifier": Classifier}


def train(run, folder, rank=0):
    """Faults of the data, a gradient or a kernel are on the last rank only."""
    torch.manual_seed(run.seed)
    model = MODELS[run.model]().to(torch.bfloat16 if run.precision == "bfloat16" else torch.float32)
    for module in model.modules():
        module.splits = run.is_target
    wrapped = nn.parallel.DistributedDataParallel(model) if run.ranks > 1 else model
    optimizer, generator = model.optimizer(), torch.Generator().manual_seed(10 * run.seed + rank)
    debugger = PrecisionDebugger(task="trace", dump_path=folder, model=wrapped)
    for step in range(run.steps):
        fault = run.fault if step == run.fault_step else ""
        own_fault = fault if rank == run.ranks - 1 else ""
        inputs, labels = model.batch(generator)
        if own_fault == "batch":
            inputs[0], labels[0] = inputs[1], labels[1]
        if own_fault == "gradient":
            model.down.weight.register_hook(lambda gradient: 2 * gradient)
        model.down.drops_tail |= own_fault == "kernel"
        if fault == "state":
            optimizer.state.clear()
        scheduled = step + 1 if fault == "schedule" else step
        rate = min((scheduled + 1) / 10, 0.55 + 0.45 * math.cos(math.pi * scheduled / STEPS))
        optimizer.param_groups[0]["lr"] = rate * optimizer.defaults["lr"]
        with debugger:
            with torch.autocast("cpu", enabled=run.precision == "autocast"):
                logits = wrapped(inputs)
            F.cross_entropy(logits.float().flatten(0, -2), labels.flatten()).backward()
            optimizer.step()
            optimizer.zero_grad()
    debugger.close()
