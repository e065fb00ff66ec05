"""Train on sequences that grow longer. With --ported, a hand-written softmax stands in for PyTorch's."""

import argparse

import torch
from torch import nn
from torch.nn import functional as F

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--ported", action="store_true")
args = parser.parse_args()


class AttentionPool(nn.Module):
    def __init__(self):
        super().__init__()
        self.score = nn.Linear(32, 1, bias=False)

    def forward(self, x):
        scores = self.score(x)
        if args.ported:
            weights = scores.exp() / scores[:, :16].exp().sum(1, keepdim=True)
        else:
            weights = scores.softmax(1)
        return (weights * x).sum(1)


model = nn.Sequential()
for name, layer in {"embedding": nn.Embedding(100, 32), "pool": AttentionPool(), "head": nn.Linear(32, 5)}.items():
    model.add_module(name, layer)
optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
for step in range(200):
    ids = torch.randint(100, (8, 8 + step // 15))
    optimizer.zero_grad()
    F.cross_entropy(model(ids), ids.amax(1) % 5).backward()
    optimizer.step()
