"""Gradients that go through a bucket from `torch.empty`, as in ZeRO-2."""

import pytest
import torch

from msprobe import compare
from msprobe.pytorch import PrecisionDebugger


def train(folder, leftover, ranks=2):
    torch.manual_seed(0)
    model, x = torch.nn.Linear(4, 3), torch.randn(5, 4)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with PrecisionDebugger(dump_path=folder, level="L0", model=model):
        model(x).square().sum().backward()
        for size in (100, 60):
            bucket, used = torch.empty(size), 0
            bucket.untyped_storage().fill_(leftover)
            for weight in model.parameters():
                part = bucket.view(-1).narrow(0, used, weight.numel())
                part.copy_(weight.grad.view(-1))
                weight.grad.data = part.data.view_as(weight)
                used += weight.numel()
            bucket.narrow(0, 0, used).div_(ranks)
        optimizer.step()
    return folder


@pytest.mark.parametrize("leftover", [0x40, 0xFF], ids=["numbers", "nan"])
def test_what_the_bucket_held_before_is_no_difference(leftover, tmp_path):
    golden = train(tmp_path / "golden", 0)
    assert compare(train(tmp_path / "healthy", leftover), golden, workers=1)
    assert compare(train(tmp_path / "faulty", leftover, ranks=1), golden, workers=1).verdict == "diverged"
