"""Training that ends in NaN: one sample of the third batch is all zeros."""

import torch
from torch import nn


class Normalise(nn.Module):
    def forward(self, x):
        return x / (x.square().sum(-1, keepdim=True).sqrt() + 1e-6)


class Autoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encode, self.normalise, self.decode = nn.Linear(16, 8, bias=False), Normalise(), nn.Linear(8, 16)

    def forward(self, x):
        return self.decode(self.normalise(self.encode(x)))


torch.manual_seed(0)
model = Autoencoder()
optimizer = torch.optim.SGD(model.parameters(), 0.1)
data = torch.randn(5, 4, 16)
data[2, 1] = 0
for step, batch in enumerate(data):
    optimizer.zero_grad()
    loss = nn.functional.mse_loss(model(batch), batch)
    loss.backward()
    optimizer.step()
    print(f"step {step}: loss {loss.item():.2f}")
