"""What comparing costs, beside mindstudio-probe: time, memory and growth. docs/speed-comparing.md has the method.

python benchmarks/comparing.py PEER_PYTHON
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from itertools import takewhile
from pathlib import Path
from statistics import median_low
from typing import NamedTuple

MB = 1e6
RECORD = re.compile(r' *"[^"]*\.(forward|backward|parameters_grad)[^"]*": ?\{')
RECORDER = """
import json, sys, torch
from decoder import VOCABULARY, build
from msprobe.pytorch import PrecisionDebugger

config, side, (size, layers, batches, sequences) = *sys.argv[1:3], json.loads(sys.argv[3])
model, batch = build(size, layers=layers)
if side == "target":
    model.blocks[layers // 2].norm2.eps = 0.1
debugger = PrecisionDebugger(config_path=config)
debugger.start(model=model)
for _ in range(batches):
    model(torch.randint(VOCABULARY, (sequences, batch.shape[1]))).backward()
debugger.stop()
debugger.step()
"""


class Cost(NamedTuple):
    wall: float
    cpu: float
    peak: float
    """The resident bytes of the largest process, mapped files included."""


def run(command, folder, **environment):
    began = time.perf_counter()
    with (folder / "log").open("w") as log:
        process = subprocess.Popen(command, cwd=folder, env=os.environ | environment, stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
    process.returncode = status
    if status:
        sys.exit(f"{command} failed:\n{(folder / 'log').read_text()[-3000:]}")
    return Cost(time.perf_counter() - began, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024)


def record(python, folder, task, size, layers, batches=1, sequences=2):
    """A step of a decoder in `golden`, and the same with one wrong epsilon in `target`. Earlier ones are reused."""
    folder.mkdir(exist_ok=True)
    for side in ("target", "golden"):
        if not (folder / side).exists():
            config = {"task": task, "level": "mix", "risk_level": "ALL", "dump_path": str(folder / side), task: {}}
            (folder / "config.json").write_text(json.dumps(config))
            command = [python, "-c", RECORDER, "config.json", side, json.dumps([size, layers, batches, sequences])]
            run(command, folder, PYTHONPATH=str(Path(__file__).resolve().parent), OMP_NUM_THREADS="1")
    return folder


def dump_file(folder, side):
    return next((folder / side).glob("step0/*/dump.json"))


def records(folder):
    """Line by line: a child's peak memory counts from that of this process."""
    with dump_file(folder, "golden").open() as lines:
        return sum(map(bool, map(RECORD.match, takewhile(lambda line: line != '"frames":{\n', lines))))


def compare(python, folder, verdict="diverged", whole=False, options=()):
    """The whole process of one `msprobe compare`, which must leave a table and, if it is ours, the right verdict."""
    shutil.rmtree(folder / "out", ignore_errors=True)
    target, golden = (folder / side if whole else dump_file(folder, side) for side in ("target", "golden"))
    command = [Path(python).with_name("msprobe"), "compare", "-tp", target, "-gp", golden, "-o", folder / "out"]
    cost = run([*command, *options], folder)
    assert list((folder / "out").glob("compare_result*.csv")), (folder / "log").read_text()
    if python == sys.executable:
        assert json.loads((folder / "out" / "verdict.json").read_text())["verdict"] in verdict.split()
    return cost


def middle(rounds, *cases):
    """The cases take turns, and the middle run of each counts."""
    return [median_low(costs) for costs in zip(*([case() for case in cases] for _ in range(rounds)))]


def row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def beside_peer(args, task, size, layers):
    ours = record(sys.executable, args.folder / f"{task}-ours", task, size, layers)
    theirs = record(args.peer, args.folder / f"{task}-peer", task, size, layers)
    files = [[file.stat() for file in (folder / "golden").rglob("*.pt")] for folder in (ours, theirs)]
    own, peer, foreign = middle(
        args.rounds,
        lambda: compare(sys.executable, ours),
        lambda: compare(args.peer, theirs),
        lambda: compare(sys.executable, theirs),
    )
    row(f"`{task}`: records", *(f"{records(folder):,}" for folder in (ours, theirs)), "")
    if task == "tensor":
        row("`tensor`: files of one side", *(f"{sum(f.st_size for f in side) / MB:.0f} MB" for side in files), "")
    for work, mine, yours in (
        ("wall time, each on its own dumps", own.wall, peer.wall),
        ("CPU time, each on its own dumps", own.cpu, peer.cpu),
        ("wall time, both on mindstudio-probe's dumps", foreign.wall, peer.wall),
    ):
        row(f"`{task}`: {work}", f"{mine:.2f} s", f"{yours:.1f} s", f"{yours / mine:.1f} times as fast")
    row(f"`{task}`: peak memory", f"{own.peak / MB:.0f} MB", f"{peer.peak / MB:.0f} MB", "")
    if task == "tensor":
        reading = floor(ours)
        row(
            "`tensor`: floor, one read of each distinct file",
            f"{reading:.2f} s",
            "",
            f"{own.wall / reading:.0f} times the floor",
        )


def floor(folder):
    distinct = {file.stat().st_ino: file for file in folder.rglob("*.pt")}
    block, began = bytearray(1 << 20), time.perf_counter()
    for path in distinct.values():
        with path.open("rb", buffering=0) as file:
            while file.readinto(block):
                pass
    return time.perf_counter() - began


def growth(work, small, large, **options):
    one, ten = middle(
        2, *(lambda folder=folder: compare(sys.executable, folder, **options) for folder in (small, large))
    )
    row(work, f"{one.wall:.2f} s, then {ten.wall:.2f} s", "", f"{ten.wall / one.wall:.1f} times")
    return one, ten


def decoders(args):
    small = record(sys.executable, args.folder / "tenth", "statistics", "small", args.layers // 10)
    return small, record(sys.executable, args.folder / "statistics-ours", "statistics", "small", args.layers)


def more_records(args):
    folders = decoders(args)
    (one, ten), (few, many) = growth("Ten times the records", *folders), map(records, folders)
    row("Memory for each further record", f"{(ten.peak - one.peak) / (many - few) / 1e3:.1f} KB", "", "")


def a_million_records(args):
    folder = record(sys.executable, args.folder / "million", "statistics", "small", 300, batches=45)
    cost = compare(sys.executable, folder, options=("--workers", "1"))  # so that one process has all the memory
    row(f"{records(folder):,} records, in 45 micro-batches", f"{cost.wall:.0f} s, {cost.peak / 1e9:.2f} GB", "", "")


def more_rows(args):
    sizes = [(args.folder / f"rows-{count}", count) for count in (100, 1000)]
    folders = [record(sys.executable, folder, "statistics", "small", 8, sequences=count) for folder, count in sizes]
    growth("Ten times the rows of each activation", *folders)


def more_ranks(args):
    folders = [args.folder / f"ranks-{count}" for count in (2, 20)]
    for folder, count in zip(folders, (2, 20)):
        for side in ("target", "golden"):
            for rank in range(count):
                source = dump_file(decoders(args)[0], side).parent
                shutil.copytree(source, folder / side / "step0" / f"rank{rank}", dirs_exist_ok=True)
    growth("Ten times the ranks", *folders, whole=True)


def write_dump(folder, records):
    (folder / "step0" / "rank0" / "dump_tensor_data").mkdir(parents=True, exist_ok=True)
    task = "tensor" if any("data_name" in record["output"][0] for record in records.values()) else "statistics"
    document = {"task": task, "level": "L1", "framework": "pytorch", "data": records}
    (folder / "step0" / "rank0" / "dump.json").write_text(json.dumps(document))


def entry(size, value, **more):
    statistics = {"Max": value, "Min": value, "Mean": value, "Norm": value * size**0.5}
    return {"type": "torch.Tensor", "dtype": "torch.float32", "shape": [size], **statistics, **more}


def nothing_matches(args):
    folders = [args.folder / f"unrelated-{count}" for count in (2_000, 20_000)]
    for folder, count in zip(folders, (2_000, 20_000)):
        for side, op, size in (("target", "sin", 7), ("golden", "exp", 11)):
            calls = (
                {"input_args": [entry(size, size + n)], "output": [entry(size, size + n + 1)]} for n in range(count)
            )
            write_dump(folder / side, {f"Torch.{op}.{n}.forward": call for n, call in enumerate(calls)})
    growth("Ten times the records, when nothing matches", *folders, verdict="inconclusive")


def one_tensor(args):
    import numpy as np

    folders = [args.folder / f"tensor-{millions}" for millions in (50, 500)]
    for folder, millions in zip(folders, (50, 500)):
        for side, value in (("target", 2.0), ("golden", 1.0)):
            output = entry(millions * 10**6, value, data_name="x.npy")
            write_dump(folder / side, {"Torch.exp.0.forward": {"input_args": [entry(1, 1.0)], "output": [output]}})
            with (dump_file(folder, side).parent / "dump_tensor_data" / "x.npy").open("wb") as file:
                header = {"descr": "<f4", "fortran_order": False, "shape": (millions * 10**6,)}
                np.lib.format.write_array_header_1_0(file, header)
                file.writelines([np.full(10**6, value, np.float32).tobytes()] * millions)
    _, cost = growth("Ten times the bytes", *folders)
    row("Peak memory for one tensor of 2 GB a side", f"{cost.peak / MB:.0f} MB", "", "")
    for folder in folders:
        shutil.rmtree(folder)


def main():
    parts = {
        "statistics": lambda args: beside_peer(args, "statistics", "small", args.layers),
        "tensor": lambda args: beside_peer(args, "tensor", "larger", 4),
        "records": more_records,
        "million": a_million_records,
        "rows": more_rows,
        "unrelated": nothing_matches,
        "ranks": more_ranks,
        "bytes": one_tensor,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", type=os.path.abspath, help="the Python of an environment with mindstudio-probe 26.2.0")
    parser.add_argument(
        "--folder", help="keep the dumps here and reuse them; they need 12 GB (default: a temporary one)"
    )
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts), help="the measurements to make")
    parser.add_argument("--layers", type=int, default=300, help="of the small decoder; 300 give 20,000 records")
    parser.add_argument("--rounds", type=int, default=3, help="runs of each tool")
    args = parser.parse_args()
    print("| Work | msprobe | mindstudio-probe | Result |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        args.folder = Path(args.folder or scratch).resolve()
        args.folder.mkdir(exist_ok=True)
        # Both tools start from compiled bytecode, however they were installed.
        os.environ.update(PYTHONPYCACHEPREFIX=str(args.folder / "bytecode"), PYTHONDONTWRITEBYTECODE="")
        for name in args.only:
            parts[name](args)


if __name__ == "__main__":
    main()
