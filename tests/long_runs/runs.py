"""A small traced training run, which a test can change at any step."""

import torch
from torch import nn

from msprobe.pytorch import PrecisionDebugger


class Net(nn.Module):
    def __init__(self, reorders=False):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.hidden, self.head = nn.Embedding(5000, 8), nn.Linear(8, 16), nn.Linear(16, 4)
        self.reorders, self.gain = reorders, 1.0

    def forward(self, ids):
        x = self.embed(ids)
        x = x.flip(1).cumsum(1)[:, -1] if self.reorders else x.sum(1)
        return self.head(self.gain * self.hidden(x).tanh())


class Run:
    def __init__(self, reorders=False):
        self.model = Net(reorders)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 1e-3)
        self.ids = None

    def step(self, number, change=None):
        self.ids = torch.randint(4900, 4950, (8, 6), generator=torch.Generator().manual_seed(number))
        if change:
            change(self)
        self.optimizer.zero_grad()
        nn.functional.cross_entropy(self.model(self.ids), torch.arange(8) % 4).backward()
        self.optimizer.step()

    def trace(self, folder, steps=range(12), changes=None):
        debugger = PrecisionDebugger(task="trace", dump_path=folder, model=self.model)
        for number in steps:
            with debugger:
                self.step(number, (changes or {}).get(number))
        debugger.close()
        return folder
