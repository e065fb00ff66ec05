"""Kernels for the npu double, each with a fault that `planted` switches on, and a model that uses them all."""

import os
import sys
import time
from pathlib import Path

import torch
from torch.nn import functional as F

from msprobe.pytorch import PrecisionDebugger
from tests.pytorch import npu_double

aten = torch.ops.aten
FAULTS = ("accumulation", "last_row", "gradient", "mask")
planted = set(os.environ.get("PLANTED", "").split())


def _kernel(func, *args, **kwargs):
    if func is aten.addmm.default:  # in float32 and in an order of its own, so that it is not the CPU's kernel
        total = args[0].float()
        for column, row in zip(args[1].float().T, args[2].float()):
            total = total + column[:, None] * row
            total = total.bfloat16().float() if "accumulation" in planted else total
        return total.to(args[1].dtype)
    if func is aten.gelu.default and "crash" in planted:
        os.abort()
    if func is aten.tanh.default and "hang" in planted:
        time.sleep(600)
    result = func(*args, **kwargs)
    if func is aten.gelu.default and "last_row" in planted:
        result[-1, -1] = 0
    if func is aten.tanh_backward.default and "gradient" in planted:
        result = args[0] * (1 - args[1])  # the square is missing
    return result


class _Overload:
    """Stands for an op in the double's dispatcher, which then calls `_kernel`."""

    is_view = False

    def __init__(self, func):
        self.func, self.tags = func, func.tags

    def __call__(self, *args, **kwargs):
        return _kernel(self.func, *args, **kwargs)


_OURS = (aten.addmm.default, aten.gelu.default, aten.tanh.default, aten.tanh_backward.default)
_dispatch = npu_double.NpuTensor.__torch_dispatch__
npu_double.NpuTensor.__torch_dispatch__ = classmethod(
    lambda cls, func, *rest, **named: _dispatch(_Overload(func) if func in _OURS else func, *rest, **named)
)


@npu_double.define(
    "npu_fusion_attention(Tensor query, Tensor key, Tensor value, int head_num, str input_layout, Tensor? pse=None,"
    " Tensor? padding_mask=None, Tensor? atten_mask=None, float scale=1., float keep_prob=1.)"
    " -> (Tensor, Tensor, Tensor)"
)
def _attention(
    query, key, value, head_num, input_layout, pse=None, padding_mask=None, atten_mask=None, scale=1.0, keep_prob=1.0
):
    """Rounds as flash attention does: the exponentials before they meet the values, and nothing else."""
    hidden = atten_mask.triu(2) if "mask" in planted else atten_mask
    scores = (query.float() @ key.float().mT * scale).masked_fill(hidden, -1e30)
    peak = scores.detach().amax(-1, keepdim=True)
    weights = (scores - peak).exp()
    total = weights.sum(-1, keepdim=True)
    output = weights.to(value.dtype).float() @ value.float() / total
    return output.to(value.dtype), peak.expand(-1, -1, -1, 8), total.detach().expand(-1, -1, -1, 8)


def arguments(seed=0):
    generator = torch.Generator().manual_seed(seed)
    x, weight, bias, gamma = (torch.randn(shape, generator=generator) for shape in ((32, 128), (128, 128), 128, 128))
    floats = [part.bfloat16().to("npu").requires_grad_() for part in (x, weight / 11, bias, gamma)]
    return *floats, torch.ones(16, 16, dtype=torch.bool).triu(1).to("npu")


def step(x, weight, bias, gamma, mask):
    heads = torch.addmm(bias, x, weight).view(2, 16, 4, 32).transpose(1, 2)
    attended = torch.ops.npu.npu_fusion_attention(heads, heads * 0.5, heads + 1, 4, "BNSD", atten_mask=mask, scale=0.1)[
        0
    ]
    hidden = torch.tanh(F.gelu(attended.transpose(1, 2).reshape(2, 16, 128)))
    torch.ops.npu.npu_rms_norm(hidden, gamma)[0].float().square().mean().backward()


def record(folder):
    """In `tensor`, step 0 is healthy and each further step has one of FAULTS. `statistics` has a healthy step."""
    for task, faults in (("tensor", (None, *FAULTS)), ("statistics", (None,))):
        debugger = PrecisionDebugger(task=task, level="L1", dump_path=folder / task)
        for fault in faults:
            planted.clear()
            planted.add(fault)
            given = arguments()
            debugger.start()
            step(*given)
            debugger.stop()
            debugger.step()
        debugger.close()


if __name__ == "__main__":
    record(Path(sys.argv[1]))
