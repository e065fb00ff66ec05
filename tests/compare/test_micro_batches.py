"""Each micro-batch of a step is judged on its own gradients, however many came before it."""

import copy

import pytest
import torch
from torch import nn

from msprobe import compare

MICRO_BATCHES = 24


class Twice(nn.Module):
    """Its weight's gradient is the sum of two shares."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(32, 32)

    def forward(self, x):
        return self.layer(self.layer(x).tanh())


def accumulating(fault):
    def loss(model, batches):
        for batch in batches[:-1]:
            model(batch).float().square().mean().backward()
        model.fault = fault
        return model(batches[-1]).float().square().mean()

    return loss


@pytest.mark.parametrize("error", [0.0, 0.06])
def test_the_last_micro_batch_is_held_to_the_bound_of_the_first(record, error):
    golden, batches, noise = Twice(), torch.randn(MICRO_BATCHES, 64, 32), torch.randn(32, 32)
    target = copy.deepcopy(golden).bfloat16()
    target.fault = 0.0
    target.layer.weight.register_hook(lambda grad: grad + (target.fault * grad.std() * noise).bfloat16())
    result = compare(record(target, batches.bfloat16(), accumulating(error)), record(golden, batches, accumulating(0)))
    assert result.verdict == ("diverged" if error else "close")
    assert [(cause.module, cause.phase) for cause in result.causes] == ([("layer", "backward")] if error else [])
