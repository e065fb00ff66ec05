import numpy as np
import torch
from torch import nn


class Tiny(nn.Module):
    """The model of the peer's samples, with their weights."""

    def __init__(self, save=None):
        super().__init__()
        self.conv, self.norm, self.fc = nn.Conv2d(1, 2, 3), nn.LayerNorm(8), nn.Linear(8, 3)
        self.save = save or (lambda *_: None)
        generator = np.random.RandomState(0)
        with torch.no_grad():
            for parameter in self.parameters():
                parameter.copy_(0.3 * draw(generator, *parameter.shape))

    def forward(self, x):
        a = self.conv(x).flatten(1)
        self.save(a, "conv_out")
        b = self.norm(a)
        self.save({"out": b, "pair": [a, b], "tag": 7}, "norm_io")
        return self.fc(torch.relu(b))


def draw(generator, *shape):
    return torch.from_numpy(generator.standard_normal(shape).astype("float32"))


def tiny_batch(rank=0):
    generator = np.random.RandomState(1 + rank)
    return draw(generator, 2, 1, 4, 4), draw(generator, 2, 3)


def train_tiny(model, rank=0):
    x, y = tiny_batch(rank)
    loss = nn.functional.mse_loss(model(x), y)
    loss.backward()
    return loss


class Lambda(nn.Module):
    """Runs `function(self, *args)`, and has the given submodules, weights and settings."""

    def __init__(self, function, **children):
        super().__init__()
        self.function = function
        for name, child in children.items():
            setattr(self, name, child)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)
