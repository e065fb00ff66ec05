"""A small classifier and its data, for the how-to pages."""

import torch
from torch import nn


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(100, 32)
        self.encoder = nn.TransformerEncoderLayer(32, nhead=4, dim_feedforward=64, dropout=0.0, batch_first=True)
        self.head = nn.Linear(32, 5)

    def forward(self, ids):
        return self.head(self.encoder(self.embedding(ids)).mean(1))


def batches():
    """Three batches of token ids and labels. The label -100 marks a sample that the loss ignores."""
    random = torch.Generator().manual_seed(0)
    for _ in range(3):
        ids, labels = torch.randint(100, (8, 12), generator=random), torch.randint(5, (8,), generator=random)
        labels[:3] = -100
        yield ids, labels
