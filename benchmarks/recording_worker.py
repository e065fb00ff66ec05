"""Trains one decoder for benchmarks/recording.py, a step for each line of input. It runs in either environment."""

import json
import resource
import sys
import time

import torch
from decoder import build


def load(size, layers):
    """A model, and what gives its loss."""
    if size != "SmolLM2":
        model, batch = build(size, layers=layers)
        return model, lambda: model(batch)
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M", dtype=torch.float32).train()
    ids = torch.randint(model.config.vocab_size, (2, 512), generator=torch.Generator().manual_seed(0))
    return model, lambda: model(input_ids=ids, labels=ids).loss


def main(size, layers, config=None):
    model, loss = load(size, int(layers))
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
        loss().backward()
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
