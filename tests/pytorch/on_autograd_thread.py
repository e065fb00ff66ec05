"""On the `npu` test double with autograd's own thread, as on a real device: records equal those of the CPU."""

import os
import sys
import threading
from pathlib import Path

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import tests.pytorch.npu_double  # noqa: F401
from msprobe.pytorch import PrecisionDebugger
from msprobe_core.dump.reader import read_dump


class Square(torch.autograd.Function):
    threads = set()

    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(context, gradient):
        Square.threads.add(threading.get_ident())
        return gradient * context.saved_tensors[0] * 2


class Force(nn.Module):
    def forward(self, x):
        return x + torch.autograd.grad(Square.apply(x).sum(), x, retain_graph=True)[0]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.force, self.repeated = nn.Linear(4, 4), Force(), nn.Linear(4, 4)

    def forward(self, x):
        return checkpoint(self.repeated, self.force(self.first(x)), use_reentrant=True, preserve_rng_state=False)


def places(device, folder):
    model, x = Net().to(device), torch.ones(2, 4).to(device)
    with PrecisionDebugger(dump_path=folder, level="mix", model=model):
        model(x).sum().backward()
    calls = read_dump(folder / "step0/rank0/dump.json").calls
    return {
        call.name: (call.module, call.parent and call.parent.name, call.source)
        for call in calls
        if call.is_recompute or call.in_backward
    }


if __name__ == "__main__":
    torch.autograd.set_multithreading_enabled(True)
    torch.npu.get_amp_supported_dtype = lambda: [torch.float16]  # a checkpoint asks for it
    expected, found = (places(device, Path(sys.argv[1], device)) for device in ("cpu", "npu"))
    assert len(Square.threads) == 2
    assert {"force", "repeated"} <= {module for module, _, source in expected.values() if source}
    assert found == expected, (found, expected)
    os._exit(0)  # the double's autograd thread can abort the process at an ordinary exit
