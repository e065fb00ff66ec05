"""What recording costs, beside mindstudio-probe: time, disk and memory. docs/speed-recording.md has the method.

python benchmarks/recording.py PEER_PYTHON
"""

import argparse
import json
import math
import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import mean, median

import numpy as np

from msprobe_core.dump.reader import read_dump
from msprobe_core.numerics.dtypes import numpy_dtype

WARM_UP = 2
MB = 1e6


class Worker:
    """A process that trains a decoder, with the debugger if `task` is given."""

    def __init__(self, python, folder, size, layers, task=None, environment=None, **options):
        folder.mkdir()
        self.dump = folder / "dump"
        self.samples = []
        command = [python, str(Path(__file__).with_name("recording_worker.py").resolve()), size, str(layers)]
        if task:
            config = {"task": task, "level": "mix", "risk_level": "ALL", "dump_path": str(self.dump), task: {}}
            (folder / "config.json").write_text(json.dumps(config | options))
            command.append(str(folder / "config.json"))
        self._log = folder / "log"
        with self._log.open("w") as log:
            environment = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": ""} | (environment or {})
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
            self.process = subprocess.Popen(command, cwd=folder, env=environment, text=True, **pipes)

    def step(self, debugger=True, update=True):
        print(json.dumps({"debugger": debugger, "update": update}), file=self.process.stdin, flush=True)
        for line in self.process.stdout:
            if line.startswith("measured "):
                self.samples.append(json.loads(line.removeprefix("measured ")))
                return self.samples[-1]
        sys.exit(f"A worker failed:\n{self._log.read_text()}")

    def typical(self, measure, average=median):
        return average(sample[measure] for sample in self.samples[WARM_UP:])

    def disk(self):
        """The bytes that the dump takes, with linked files counted once."""
        return sum({(stat := file.stat()).st_ino: stat.st_blocks * 512 for file in self.dump.rglob("*")}.values())

    def last_dump(self):
        return next((self.dump / f"step{len(self.samples) - 1}").glob("*/dump.json"))


class Bench(ExitStack):
    """The workers of one comparison, in a folder that is removed afterwards."""

    def __init__(self, args):
        super().__init__()
        self._pythons = {"plain": sys.executable, "ours": sys.executable, "peer": os.path.abspath(args.peer)}  # noqa: PTH100
        self._folder = Path(self.enter_context(tempfile.TemporaryDirectory(dir=args.folder)))

    def start(self, name, size, layers, task, **options):
        task = None if name == "plain" else task
        worker = Worker(self._pythons[name], self._folder / name, size, layers, task, **options)
        self.enter_context(worker.process)
        return worker

    def start_all(self, *case, **options):
        return [self.start(name, *case, **options) for name in self._pythons]


def row(work, ours, peer, result):
    print(f"| {work} | {ours} | {peer} | {result} |", flush=True)


def share(ours, peer):
    return f"1/{peer / ours:.1f}" if ours > 0 else "below the noise"


def floor(dump):
    """The bytes of a step's distinct tensors, and the time that reading as many bytes from memory takes."""
    leaves = [leaf for call in read_dump(dump).calls for leaf in call.leaves if leaf.is_tensor]
    sizes = {(leaf.fingerprint, leaf.norm): leaf.size * numpy_dtype(leaf.dtype).itemsize for leaf in leaves}
    memory, best = np.ones(1 << 25, np.int64), math.inf
    for _ in range(5):
        began = time.perf_counter()
        np.bitwise_or.reduce(memory)
        best = min(best, time.perf_counter() - began)
    return sum(sizes.values()), sum(sizes.values()) / memory.nbytes * best


def time_added(args, size, layers, task, rounds):
    with Bench(args) as bench:
        plain, ours, peer = bench.start_all(size, layers, task)
        for number in range(WARM_UP + rounds):
            for worker in (plain, ours, peer):
                shutil.rmtree(worker.dump / f"step{number - 2}", ignore_errors=True)
                worker.step()
            if number == 0:
                disk = ours.disk(), peer.disk()
        case = f"`{task}`, {size}" + (f", {layers} layers" if layers != 8 else "")
        for measure, name in (("wall", "Wall"), ("cpu", "CPU")):
            base = plain.typical(measure)
            added = [worker.typical(measure) - base for worker in (ours, peer)]
            work = f"{name} time added to a step of {base * 1e3:.0f} ms: {case}"
            row(work, *(f"{seconds * 1e3:.0f} ms" for seconds in added), share(*added))
        if task == "statistics":
            # Python's full garbage collections fall in few steps, so a median leaves them out.
            base, *totals = (worker.typical("cpu", mean) for worker in (plain, ours, peer))
            added = [total - base for total in totals]
            row(f"Mean CPU time added: {case}", *(f"{seconds * 1e3:.0f} ms" for seconds in added), share(*added))
            records = [len(json.loads(worker.last_dump().read_text())["data"]) for worker in (ours, peer)]
            row(f"Records in a step: {case}", *records, "")
            distinct, reading = floor(ours.last_dump())
            distance = f"{(ours.typical('wall') - plain.typical('wall')) / reading:.1f} times the floor"
            row(f"Floor, one read of {distinct / MB:.0f} MB: {case}", f"{reading * 1e3:.1f} ms", "", distance)
        row(f"Disk for one step: {case}", *(f"{used / MB:.2f} MB" for used in disk), f"{disk[0] / disk[1]:.2f} times")


def real_model(args):
    """In one process, with a plain step on either side of each recorded one: a step varies by more than is added."""
    for level in ("L0", "mix"):
        with Bench(args) as bench:
            ours = bench.start("ours", "SmolLM2", 0, "statistics", level=level)
            ours.step()
            times = [ours.step(debugger=bool(number % 2))["cpu"] for number in range(9)]
            added = median(times[at] - mean(times[at - 1 : at + 2 : 2]) for at in range(1, len(times), 2))
            plain = median(times[::2])
            work = f"CPU time added to a step of {plain:.1f} s: SmolLM2-135M, `{level}`"
            row(work, f"{added * 1e3:.0f} ms", "", f"{added / plain:.1%} of the step")


def unchanged_weights(args):
    with Bench(args) as bench:
        ours = bench.start("ours", "larger", 2, "tensor")
        for _ in range(2):
            ours.step(update=False)
        first, second = (sorted(ours.dump.glob(f"step{step}/*/*/*.parameters.*")) for step in range(2))
        linked = sum(a.samefile(b) for a, b in zip(first, second, strict=True))
        row("Unchanged weights that a second step links to", f"{linked} of {len(second)}", "", "")


def not_selected(args):
    """In one process, so that both kinds of step have the same memory layout. Step 0 is recorded, the rest are not."""
    with Bench(args) as bench:
        ours = bench.start("ours", "small", 8, "statistics", step=[0])
        ours.step()
        ratios = []
        for number in range(300):
            times = {debugger: ours.step(debugger)["cpu"] for debugger in ((True, False), (False, True))[number % 2]}
            ratios.append(times[True] / times[False])
        row("A step that is not selected: small", f"{median(ratios) - 1:+.2%}", "", "")


def memory(args):
    # glibc otherwise keeps freed tensors at random, which moves the peak by more than the recorder does.
    environment = {"MALLOC_MMAP_THRESHOLD_": "65536"}
    with Bench(args) as bench:
        workers = bench.start_all("larger", 8, "statistics", environment=environment)
        plain, ours, peer = ([worker.step()["peak"] for _ in range(3)][-1] for worker in workers)
        work = f"Memory added to a peak of {plain / MB:.0f} MB: `statistics`, larger"
        row(work, *(f"{(peak - plain) / MB:.0f} MB" for peak in (ours, peer)), f"{ours / plain - 1:.1%}")


def main():
    parts = {
        "small": lambda args: time_added(args, "small", 8, "statistics", 40),
        "larger": lambda args: time_added(args, "larger", 8, "statistics", 10),
        "tensor-small": lambda args: time_added(args, "small", 8, "tensor", 5),
        "tensor-larger": lambda args: time_added(args, "larger", 2, "tensor", 8),
        "real": real_model,
        "weights": unchanged_weights,
        "unselected": not_selected,
        "memory": memory,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", help="the Python of an environment with mindstudio-probe 26.2.0 and the same torch")
    parser.add_argument("--folder", help="where the dumps go for a while; they need 4 GB (default: the temporary one)")
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts), help="the measurements to make")
    args = parser.parse_args()
    print("| Work | msprobe | mindstudio-probe | Result |\n|---|---|---|---|")
    for name in args.only:
        parts[name](args)


if __name__ == "__main__":
    main()
