"""Trains one decoder for benchmarks/recording.py, a step for each line of input. It runs in either environment."""

import json
import resource
import sys
import time

import torch
from decoder import build


def main(size, layers, config=None):
    model, batch = build(size, layers=int(layers))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    debugger = None
    if config:
        from msprobe.pytorch import PrecisionDebugger

        debugger = PrecisionDebugger(config_path=config)
    for line in sys.stdin:
        order = json.loads(line)
        active = debugger if order["debugger"] else None
        optimizer.zero_grad()
        wall, cpu = time.perf_counter(), time.process_time()
        if active:
            active.start(model=model)
        model(batch).backward()
        if active:
            active.stop()
        if order["update"]:
            optimizer.step()
        if active:
            active.step()
        wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        print("\nmeasured", json.dumps({"wall": wall, "cpu": cpu, "peak": peak}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
