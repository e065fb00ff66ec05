"""Train the PyTorch model from original.pt, as docs/how-to/port-to-flax.md saves it."""

import numpy as np
import original
import torch
from torch.nn import functional as F

model = original.Tagger()
model.load_state_dict(torch.load("original.pt"))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
for ids in torch.from_numpy(np.random.default_rng(0).integers(100, size=(2, 2, 16))):
    optimizer.zero_grad()
    F.cross_entropy(model(ids).flatten(0, 1), ids.flatten() % 5).backward()
    optimizer.step()
