"""What a trace costs: the time that it adds to a step of SmolLM2-135M, its size, and the time to compare two.

python -m benchmarks.long_runs.costs record|compare
"""

import resource
import sys
import tempfile
import time
from contextlib import nullcontext
from pathlib import Path
from statistics import median

import numpy as np

import msprobe
from msprobe_core.dump.trace import READING, TracedStep, TracedWeight, TraceHeader, TraceWriter, trace_file


def record(folder):
    """A step varies by more than a trace adds. So these do next to no work, and have all the tensors of AdamW's."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    from msprobe.pytorch import PrecisionDebugger

    class Idle(torch.optim.Optimizer):
        def step(self):
            return None

    config = AutoConfig.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    model, ids = AutoModelForCausalLM.from_config(config, dtype=torch.float32), torch.tensor([[1, 2]])
    model(ids, labels=ids).loss.backward()
    optimizer = Idle(model.parameters(), {"lr": 1e-3})
    for weight in model.parameters():
        optimizer.state[weight] = {"exp_avg": weight.grad, "exp_avg_sq": weight.detach(), "step": torch.tensor(1.0)}
    debugger = PrecisionDebugger(task="trace", dump_path=folder, model=model)

    def seconds(around):
        began = time.process_time()
        with around:
            model(ids)
            optimizer.step()
        return time.process_time() - began

    added = [seconds(debugger) - seconds(nullcontext()) for _ in range(6)]
    size = trace_file(folder, 0).stat().st_size / len(added) / len(optimizer.state)
    debugger.close()
    print(f"{median(added[1:]) * 1e3:.0f} ms of CPU time added to a step, and {added[0] * 1e3:.0f} ms to the first")
    print(f"{size:.0f} bytes for each weight and step")


def write(folder, steps, seed):
    weights = [TracedWeight(f"layers.{number}.weight", (512, 512), "float32", 0) for number in range(300)]
    facts = {"framework": "pytorch", "script": "train.py", "started": 0.0, "environment": {}, "roundoff": 2.0**-24}
    header = TraceHeader(**facts, continuity="smooth", weights=weights, states=["exp_avg", "exp_avg_sq"])
    readings = np.random.default_rng(0).uniform(1, 2, (300, 5, READING))
    readings *= 1 + 1e-7 * np.random.default_rng(seed).standard_normal(readings.shape)
    readings[:, 1] = 0
    step = TracedStep(
        loss=1.0, batch=[], settings=[{}], scaled=False, lost=False, readings=readings.astype("<f4").tobytes()
    )
    writer = TraceWriter(trace_file(folder, 0))
    for number in range(steps):
        writer.add(header, number, step)
    writer.end()
    return folder


def compare(folder):
    for steps in (1000, 10_000):
        traces = [write(folder / f"{steps}-{seed}", steps, seed) for seed in (1, 2)]
        began = time.process_time()
        result = msprobe.compare(*traces, folder / "output")
        seconds, peak = time.process_time() - began, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        print(f"{steps:,} steps of 300 weights: {result.verdict} in {seconds:.1f} s of CPU time and {peak:.0f} MB")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        {"record": record, "compare": compare}[sys.argv[1]](Path(scratch))
