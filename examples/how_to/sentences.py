"""A sentence encoder with a branch that only its export takes."""

import torch
from torch import nn


class MeanPool(nn.Module):
    def forward(self, hidden, mask):
        if torch.onnx.is_in_onnx_export():
            return hidden.mean(1)
        return (hidden * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(100, 32)
        self.mlp = nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32))
        self.pool = MeanPool()

    def forward(self, ids, mask):
        return self.pool(self.mlp(self.embedding(ids)), mask)


def load():
    torch.manual_seed(0)
    return Encoder().eval()


def batch():
    ids = torch.arange(12).reshape(2, 6)
    return {"ids": ids, "mask": (ids < 10).float()}
