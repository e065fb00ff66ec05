"""A residual classifier with BatchNorm, trained by SGD with momentum and weight decay."""

import torch
from torch import nn
from torch.nn import functional as F

from benchmarks.flax_ports.programs.data import CLASSES, IMAGES, LABELS

INPUTS = IMAGES[0]


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), nn.ReLU())
        self.conv, self.bn = nn.Conv2d(8, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8)
        self.down, self.fc = nn.Conv2d(8, 6, 3, stride=2, padding=1), nn.Linear(24, CLASSES)

    def forward(self, x):
        x = self.stem(x)
        x = F.relu(x + self.bn(self.conv(x)))
        return self.fc(F.max_pool2d(self.down(x), 2).flatten(1))


def build():
    torch.manual_seed(0)
    return Classifier()


def train(model):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9, weight_decay=5e-4)
    for images, labels in zip(torch.from_numpy(IMAGES[:2]), torch.from_numpy(LABELS)):
        optimizer.zero_grad()
        F.cross_entropy(model(images), labels).backward()
        optimizer.step()
