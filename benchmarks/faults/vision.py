"""A small residual CNN. `changes` names what differs from the reference spelling."""

from torch import nn

from benchmarks.faults.language import in_layer

CHANNELS, STAGES, CLASSES = 12, 3, 10


class Stage(nn.Module):
    def __init__(self, changes):
        super().__init__()
        padding = "reflect" if "reflect_padding" in changes else "zeros"
        self.conv = nn.Conv2d(CHANNELS, CHANNELS, 3, padding=1, padding_mode=padding)
        self.bn = nn.BatchNorm2d(CHANNELS, momentum=0.9 if "momentum" in changes else 0.1)
        self.act = nn.LeakyReLU(0.2 if "slope" in changes else 0.01, inplace="inplace" in changes)
        self.pool = (nn.AvgPool2d if "average_pool" in changes else nn.MaxPool2d)(2)

    def forward(self, x):
        return self.pool(x + self.act(self.bn(self.conv(x))))


class Cnn(nn.Module):
    def __init__(self, changes):
        super().__init__()
        self.stem = nn.Conv2d(3, CHANNELS, 3)
        self.stages = nn.Sequential(*(Stage(in_layer(changes, index)) for index in range(STAGES)))
        self.head = nn.Linear(CHANNELS, CLASSES)

    def forward(self, images):
        return self.head(self.stages(self.stem(images)).mean((2, 3)))
