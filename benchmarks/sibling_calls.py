"""Ten times the sibling calls should take about ten times as long to compare: python -m benchmarks.sibling_calls"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

import torch
from torch import nn

from msprobe import compare
from msprobe.pytorch import PrecisionDebugger

MOST = 12


class FanOut(nn.Module):
    def __init__(self, count):
        super().__init__()
        self.fc, self.head = nn.Linear(16, 16), nn.Linear(16, 8)
        self.branches = nn.ModuleList(nn.Tanh() for _ in range(count))

    def forward(self, x):
        hidden = self.fc(x)
        return self.head(torch.stack([branch(hidden) for branch in self.branches]).mean(0))


def processor_seconds(count, dtype, store):
    """Of comparing a run in `dtype` with one in float32."""
    folders = store / f"{count}-target-{dtype}", store / f"{count}-golden"
    for folder, precision in zip(folders, (getattr(torch, dtype), torch.float32)):
        if not folder.exists():
            torch.manual_seed(0)
            model, x = FanOut(count).to(precision), torch.randn(8, 16).to(precision)
            with PrecisionDebugger(dump_path=folder, level="mix", model=model) as debugger:
                model(x).square().mean().backward()
            debugger.close()
    began = time.process_time()
    compare(*folders, workers=1)
    return time.process_time() - began


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=10_000, help="of calls in the larger run")
    parser.add_argument("--dtypes", nargs="+", default=["float32", "float64"], help="of the target")
    parser.add_argument("--store", type=Path, help="keep the dumps here, and reuse those that it has")
    args = parser.parse_args()
    ratios = []
    with tempfile.TemporaryDirectory() as folder:
        for dtype in args.dtypes:
            counts = 2, args.count // 10, args.count  # the first pays for the imports
            _, few, many = (processor_seconds(count, dtype, args.store or Path(folder)) for count in counts)
            ratios.append(many / few)
            print(
                f"{dtype}: {few:.1f} s for {counts[1]:,} calls, {many:.1f} s for {counts[2]:,}: {many / few:.1f} times"
            )
    return int(max(ratios) > MOST)


if __name__ == "__main__":
    sys.exit(main())
