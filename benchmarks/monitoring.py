"""The time that monitoring adds to a training step, as a share of what mindstudio-probe adds.

    python benchmarks/monitoring.py PEER_PYTHON
    python benchmarks/monitoring.py --memory

Both watch all activations, their gradients, the weights' gradients and Adam's moments, and write CSV files. msprobe
also runs its checks. Each tool trains in a process of its own, and the processes take turns step by step, so that
they meet the same load. Times are medians of CPU time on one thread.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

WATCHED = {"xy_distribution": True, "all_xy": True, "wg_distribution": True, "mv_distribution": True}
OPS = (["norm"], ["min", "max", "mean", "norm", "nans"])
STEPS = {"small": 15, "larger": 4}
TARGET = 1 / 3


def work(size, ops):
    """Make one step for each line of input, and answer with its time."""
    import torch
    from decoder import build

    torch.set_num_threads(1)
    model, ids = build(size)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    if ops:
        from msprobe.pytorch import TrainerMon

        Path("config.json").write_text(json.dumps({**WATCHED, "ops": ops.split(",")}))
        TrainerMon("config.json", params_have_main_grad=False).set_monitor(model, optimizer=optimizer)
    for _ in sys.stdin:
        start = time.process_time()
        optimizer.zero_grad()
        model(ids).backward()
        optimizer.step()
        print("took", time.process_time() - start, flush=True)


def step(worker):
    worker.stdin.write("\n")
    worker.stdin.flush()
    return next(float(line.split()[1]) for line in worker.stdout if line.startswith("took "))


def measure(peer, size):
    """The median step of each (interpreter, ops), where no ops means no monitor."""
    runs = [(sys.executable, ""), *((python, ",".join(ops)) for ops in OPS for python in (sys.executable, peer))]
    # Without these, glibc maps and unmaps each large tensor, and page faults drown the differences.
    steady = {"MALLOC_MMAP_THRESHOLD_": str(2**25), "MALLOC_TRIM_THRESHOLD_": str(2**32), "OMP_NUM_THREADS": "1"}
    with tempfile.TemporaryDirectory() as scratch:
        workers = [
            subprocess.Popen(
                [python, Path(__file__).resolve(), "--work", size, ops],
                cwd=tempfile.mkdtemp(dir=scratch),
                env=os.environ | steady,
                text=True,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
            )
            for python, ops in runs
        ]
        rounds = [[step(worker) for worker in workers] for _ in range(2 + STEPS[size])][2:]
        for worker in workers:
            worker.communicate()
    return dict(zip(runs, map(statistics.median, zip(*rounds))))


def memory():
    """Print the resident memory over 10,000 steps of a one-layer decoder, with everything watched."""
    import resource

    import torch
    from decoder import build

    from msprobe.pytorch import TrainerMon

    torch.set_num_threads(1)
    model, ids = build("small", layers=1, width=8, tokens=4)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    rules = [{"rule_name": "AnomalyNan"}, {"rule_name": "AnomalyTurbulence", "args": {"threshold": 1000}}]
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["MONITOR_OUTPUT_DIR"], config = scratch, Path(scratch, "config.json")
        config.write_text(json.dumps({**WATCHED, "step_count_per_record": 1000, "alert": {"rules": rules}}))
        monitor = TrainerMon(config)
        monitor.set_monitor(model, optimizer)
        for count in range(1, 10_001):
            optimizer.zero_grad()
            model(ids).backward()
            optimizer.step()
            if count in (100, 1000, 5000, 10_000):
                print(f"after {count:6} steps: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:.1f} MB")
        monitor.close()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "peer", nargs="?", type=os.path.abspath, help="a Python that has mindstudio-probe and the same PyTorch"
    )
    parser.add_argument("--sizes", nargs="+", choices=STEPS, default=list(STEPS))
    parser.add_argument("--memory", action="store_true", help="measure memory over a long run, and not time")
    args = parser.parse_args()
    if args.memory:
        memory()
        return
    if args.peer is None:
        parser.error("give mindstudio-probe's Python")
    print(f"{'decoder':8}{'ops':24}{'plain step':>12}{'peer adds':>12}{'msprobe adds':>14}{'ratio':>7}")
    for size in args.sizes:
        times = measure(args.peer, size)
        plain = times[sys.executable, ""]
        for ops in map(",".join, OPS):
            theirs, ours = times[args.peer, ops] - plain, times[sys.executable, ops] - plain
            row = (
                f"{size:8}{ops:24}{plain * 1e3:9.1f} ms{theirs * 1e3:9.1f} ms{ours * 1e3:11.1f} ms{ours / theirs:7.2f}"
            )
            print(row, "" if ours <= TARGET * theirs else "above the target of 1/3", flush=True)


if __name__ == "__main__":
    work(*sys.argv[2:]) if sys.argv[1:2] == ["--work"] else main()
