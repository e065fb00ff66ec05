"""Trace healthy pairs and planted faults, and count the faults that are named at their very step.

python -m benchmarks.long_runs [--seed N] [--store FOLDER]
"""

import argparse
import random
import tempfile
from dataclasses import replace
from itertools import product
from pathlib import Path

import torch
import torch.distributed as dist

import msprobe
from benchmarks.long_runs.training import FAULTS, MODELS, STEPS, Training, train


def pairs(seed):
    """A run ends just after its fault, since later steps play no part in the judgement of that one."""
    draw = random.Random(seed)
    setups = [*product(("float32", "autocast", "bfloat16"), [1]), *product(("float32", "autocast"), [2])]
    for model, (precision, ranks) in product(MODELS, setups):
        golden = Training(model, precision, ranks, seed)
        yield replace(golden, is_target=True), golden
        for fault in FAULTS:
            step = draw.randrange(1, STEPS)
            yield replace(golden, is_target=True, fault=fault, fault_step=step, steps=step + 1), golden


def folder_of(run, store):
    return store / "-".join(map(str, vars(run).values()))


def trace(rank, runs, store, meeting):
    torch.set_num_threads(1)
    if meeting:
        dist.init_process_group("gloo", f"file://{meeting}", rank=rank, world_size=2)
    for run in runs:
        train(run, folder_of(run, store), rank)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--store", type=Path, help="keep the traces here, and use those that it has")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        store, every = args.store or Path(scratch), list(pairs(args.seed))
        runs = [run for run in dict.fromkeys(sum(every, ())) if not folder_of(run, store).exists()]
        if parallel := [run for run in runs if run.ranks == 2]:
            torch.multiprocessing.start_processes(
                trace, (parallel, store, f"{scratch}/meeting"), 2, start_method="fork"
            )
        trace(0, [run for run in runs if run.ranks == 1], store, None)
        found = alarms = cleared = 0
        for target, golden in every:
            result = msprobe.compare(folder_of(target, store), folder_of(golden, store))
            cause = result.causes[0] if result.causes else None
            if target.fault:
                is_right = bool(
                    cause and cause.step == target.fault_step and cause.rule in FAULTS[target.fault].split()
                )
                found += is_right
            else:
                is_right = cause is None
                alarms += not is_right
                cleared += bool(result)
            if not (is_right and (target.fault or result)):
                print(folder_of(target, store).name, repr(result), cause and cause.step)
    faults = sum(bool(target.fault) for target, _ in every)
    print(f"{found} of {faults} faults named at their step, by the right rule")
    print(f"{len(every) - faults} healthy pairs: {cleared} cleared, {alarms} with a cause")


if __name__ == "__main__":
    main()
