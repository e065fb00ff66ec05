"""The programs behind `tests/data/0.2.0`. Each writes into the folder that it is given. They must not change."""

import numpy as np
import torch
from torch import nn

from msprobe import DumpBuilder
from msprobe.pytorch import PrecisionDebugger, TrainerMon
from msprobe_core.record.building.quantised import Quantiser

IDS = torch.tensor([[17, 42, 99, 23, 42, 64]])


class Tagger(nn.Module):
    def __init__(self, eps=1e-5):
        super().__init__()
        self.embedding, self.norm, self.head = nn.Embedding(100, 8), nn.LayerNorm(8, eps), nn.Linear(8, 100)
        self.prompt = "a text that becomes a digest"
        for number, weight in enumerate(self.parameters()):
            weight.data = (torch.arange(weight.numel()).double() ** 1.5 + number).sin().float().view_as(weight)

    def forward(self, ids):
        return self.head(self.norm(self.embedding(ids)))


def step(model, optimizer):
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(IDS)[0, :-1], IDS[0, 1:]).backward()
    optimizer.step()


def with_optimizer(eps=1e-5):
    model = Tagger(eps)
    return model, torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)


def record(folder, eps=1e-5, **options):
    """The second step, in which the optimizer has a state."""
    model, optimizer = with_optimizer(eps)
    step(model, optimizer)
    with PrecisionDebugger(dump_path=folder, model=model, **options) as debugger:
        step(model, optimizer)
    debugger.close()
    return folder


def build(folder, is_quantised):
    x, weight = np.sin(np.arange(2 * 32 * 32) ** 1.5).astype(np.float32).reshape(2, 32, 32)
    if is_quantised:
        scales = abs(weight).max(1, keepdims=True) / 127
        weight = np.round(weight / scales) * scales
    with DumpBuilder(folder) as dump:
        quantiser = Quantiser(bits=8) if is_quantised else None
        dump.add_call("fc", "Linear", x, x @ weight.T, {"weight": weight}, quantised=quantiser)
        if is_quantised:
            dump.add_doubt("a part was not seen", "record it")
    return folder


def monitor(folder, environment):
    """`environment` sets a variable."""
    folder.mkdir(parents=True)
    environment("MONITOR_OUTPUT_DIR", str(folder))
    (folder / "config.json").write_text('{"wg_distribution": true}')
    model, optimizer = with_optimizer()
    watcher = TrainerMon(str(folder / "config.json"))
    watcher.set_monitor(model, optimizer)
    for _ in range(3):
        step(model, optimizer)
    watcher.close()
    return folder
