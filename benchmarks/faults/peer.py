"""Score mindstudio-probe on the same cases. This runs in its environment.

It finds a fault if the first row that it marks `error` or `warning` lies in the faulty module, and it passes a healthy
pair if it marks no row.
"""

import csv
import json
import os
import shutil
import sys
from importlib import import_module
from importlib.metadata import entry_points
from pathlib import Path

from benchmarks.faults import cases
from benchmarks.faults.scoring import dumps_of, record_run


def in_child(action, *arguments):
    """Its debugger is a singleton that patches torch for good, so each use gets a process."""
    if pid := os.fork():
        os.waitpid(pid, 0)
        return
    log = os.open("peer.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    try:
        action(*arguments)
    finally:
        os._exit(0)


def command(*words):
    sys.argv = ["msprobe", *map(str, words)]
    (script,) = entry_points(group="console_scripts", name="msprobe")
    script.load()()


def module_of(row, parents):
    record = max((name for name in parents if row.startswith(f"{name}.")), key=len, default=row)
    name = record if record.startswith("Module.") else parents.get(record) or ""
    parts = name.split(".")
    ends = [place for place, part in enumerate(parts) if part in ("forward", "backward", "parameters_grad")]
    return ".".join(parts[1 : ends[0] - 1]) if ends else ""


def first_marked(target, golden):
    """The module of the first marked row; None if no row is marked."""
    for step in sorted(target.glob("step*")):
        for rank, other in zip(sorted(step.iterdir()), sorted((golden / step.name).iterdir())):
            shutil.rmtree("out", ignore_errors=True)
            in_child(command, "compare", "-tp", rank / "dump.json", "-gp", other / "dump.json", "-o", "out")
            with next(Path("out").glob("*.csv")).open(encoding="utf-8-sig") as table:
                marked = next((row for row in csv.DictReader(table) if row["Result"] in ("error", "warning")), None)
            if marked:
                return module_of(marked["NPU Name"], json.loads((rank / "construct.json").read_text()))
    return None


def miss(case, task):
    target, golden = dumps_of(case, task, "mix", Path("dumps").absolute(), recorder=lambda *a: in_child(record_run, *a))
    try:
        module = first_marked(target, golden)
    except (OSError, StopIteration):
        return "it failed to record or to compare"
    finally:
        for folder in (target, golden) if task == "tensor" else ():
            shutil.rmtree(folder, ignore_errors=True)
    return "" if module in (case.module.split("|") if case.module is not None else [None]) else f"it marks {module!r}"


if __name__ == "__main__":
    for name in ("torch._dynamo", "msprobe.pytorch", "msprobe.msprobe", "msprobe.pytorch.compare.pt_compare"):
        import_module(name)  # once here, and not in every child

    csv.field_size_limit(1 << 24)
    everything, misses = cases.HEALTHY + cases.FAULTS, []
    for number in sys.argv[2:]:
        misses.append(miss(everything[int(number)], sys.argv[1]))
        print(f"    {everything[int(number)]}: {misses[-1] or 'right'}", file=sys.stderr, flush=True)
    Path("misses.json").write_text(json.dumps(misses))
