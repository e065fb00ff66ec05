"""Train the PyTorch model from original.pt, as docs/how-to/port-to-mindspore.md saves it."""

import numpy as np
import original
import torch

model = original.Transformer(vocabulary=100, width=32, heads=4, layers=2)
model.load_state_dict(torch.load("original.pt"))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
for tokens in torch.from_numpy(np.random.default_rng(0).integers(100, size=(3, 2, 17))):
    optimizer.zero_grad()
    model(tokens[:, :-1], tokens[:, 1:]).backward()
    optimizer.step()
