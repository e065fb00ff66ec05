"""Two layers, trained by plain SGD."""

import torch
from torch import nn
from torch.nn import functional as F

from benchmarks.flax_ports.programs.data import CLASSES, IMAGES, LABELS


def build():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(192, 12), nn.Tanh(), nn.Linear(12, CLASSES))


def train(model):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for images, labels in zip(torch.from_numpy(IMAGES[:2].reshape(2, 4, -1)), torch.from_numpy(LABELS)):
        optimizer.zero_grad()
        F.cross_entropy(model(images), labels).backward()
        optimizer.step()
