"""Describe a run, and record it on real processes."""

import gc
import hashlib
import importlib
import os
import shutil
import tempfile
from dataclasses import dataclass
from datetime import timedelta
from functools import partial

import torch
import torch.distributed as dist
import torch.multiprocessing

from benchmarks.layouts.results import save_results


@dataclass(frozen=True)
class Run:
    """Written as `PROGRAM option option=value ...`. The program is a module of this package with a `run` function."""

    text: str

    @property
    def program(self):
        return importlib.import_module(f"benchmarks.layouts.{self.text.split()[0]}")

    def __contains__(self, option):
        return self.get(option) is not None

    def get(self, option, default=None):
        return dict(word.partition("=")[::2] for word in self.text.split()[1:]).get(option, default)

    def count(self, option):
        return int(self.get(option, 1))

    @property
    def ranks(self):
        return self.count("tp") * self.count("dp") * self.count("pp") * self.count("cp")

    def folder(self, store, level):
        return store / f"{level}-{hashlib.sha256(self.text.encode()).hexdigest()[:10]}"


def record(runs, store, level):
    """Record the runs that `store` lacks. Those of one size share their processes, which are forked from this one."""
    missing = [run for run in dict.fromkeys(runs) if not (run.folder(store, level) / "run.txt").exists()]
    launches = {}
    for run in missing:
        shutil.rmtree(run.folder(store, level), ignore_errors=True)
        run.folder(store, level).mkdir(parents=True)
        launches.setdefault((run.program, run.ranks), []).append(run)
    for (program, _), group in launches.items():
        for some in [[run] for run in group] if getattr(program, "KEEPS_ITS_GROUPS", False) else [group]:
            getattr(program, "launch", _fork)(some, store, level)
        for run in group:
            (run.folder(store, level) / "run.txt").write_text(run.text)


def _fork(runs, store, level):
    with tempfile.TemporaryDirectory() as meeting:
        arguments = runs[0].ranks, meeting, runs, store, level
        torch.multiprocessing.start_processes(_as_rank, arguments, runs[0].ranks, start_method="fork")


def _as_rank(rank, ranks, meeting, runs, store, level):
    from msprobe.pytorch import PrecisionDebugger

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    gc.freeze()
    for number, run in enumerate(runs):
        dist.init_process_group("gloo", f"file://{meeting}/{number}", timedelta(minutes=3), ranks, rank)
        folder = run.folder(store, level)
        recording = partial(
            PrecisionDebugger, dump_path=str(folder / "dump"), task=run.get("task", "statistics"), level=level
        )
        save_results(folder, rank, run.program.run(run, recording))
        dist.barrier()
        dist.destroy_process_group()
        gc.collect()  # each group has threads that spin, for as long as anything refers to it
