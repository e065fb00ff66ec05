"""Records healthy calls that are hard to judge: random, in-place, tied, aliased, or under autocast."""

import sys
from pathlib import Path

import torch
from torch.nn import functional as F

from msprobe.pytorch import PrecisionDebugger


def calls(x, weight, ids):
    hidden = F.embedding(ids, weight)
    hidden = F.dropout(F.relu(hidden * hidden - 0.5, inplace=True), 0.25) + F.dropout1d(hidden, 0.5)
    mask = torch.zeros(16, 16, dtype=x.dtype).masked_fill(torch.ones(16, 16, dtype=torch.bool).triu(1), -torch.inf)
    heads = hidden.view(4, 16, 2, 16).transpose(1, 2)
    attended = F.scaled_dot_product_attention(heads, heads, heads, mask).transpose(1, 2).reshape(4, 16, 32)
    first, second = F.layer_norm(attended + x, (32,)).chunk(2, -1)
    best = torch.cat([first.exp().log(), second.abs().sqrt()], -1).topk(8).values
    with torch.autocast("cpu", torch.bfloat16):
        logits = F.linear(attended, weight)
    target = ids.masked_fill(ids < 5, -100).view(-1)
    picked = logits.gather(2, ids[..., None])[[0, 2]][0, 1].sum() + torch.linalg.vector_norm(x.T[x.T > 0.1])
    spread = torch.zeros_like(logits).scatter(2, logits.argsort(-1)[..., :4], logits[..., :4]).mean()
    return (
        F.cross_entropy(logits.float().view(64, -1), target) + best.mean() + picked + spread + torch.rand(4096).mean()
    )


def record(folder):
    """Step 0 is in float32 and step 1 in bfloat16. The dump `overflow` has a softmax that is sound and an exp."""
    torch.manual_seed(0)
    for task in ("tensor", "statistics"):
        debugger = PrecisionDebugger(task=task, level="L1", dump_path=folder / task)
        for dtype in (torch.float32, torch.bfloat16):
            given = [torch.randn(shape).to(dtype).requires_grad_() for shape in ((16, 32), (50, 32))]
            ids = torch.randint(50, (4, 16))
            debugger.start()
            calls(*given, ids).backward()
            debugger.stop()
            debugger.step()
    large = torch.linspace(1, 30, 64).half()
    debugger = PrecisionDebugger(task="statistics", level="L1", dump_path=folder / "overflow")
    debugger.start()
    large.softmax(0), large.exp() * 2
    debugger.close()


if __name__ == "__main__":
    record(Path(sys.argv[1]))
