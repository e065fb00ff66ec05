"""Train the perceptron in one PyTorch process."""

import torch
from torch import nn

from benchmarks.layouts.perceptron_weights import BLOCKS, HIDDEN, INPUTS, TARGETS, WEIGHTS, WIDTH


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, HIDDEN), nn.Linear(HIDDEN, WIDTH, False)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())


def build():
    model = nn.Sequential(*(Block() for _ in range(BLOCKS)))
    model.load_state_dict({name: torch.tensor(weight) for name, weight in WEIGHTS.items()})
    return model


def run(run, recording):
    model = build()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    with recording(model=model):
        (model(torch.tensor(INPUTS)) - torch.tensor(TARGETS)).square().mean().backward()
        optimizer.step()
    return {name: (range(one.numel()), one.detach().numpy() - WEIGHTS[name]) for name, one in model.named_parameters()}
