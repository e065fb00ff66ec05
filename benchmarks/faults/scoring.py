"""Record a case with msprobe and see whether the verdict is right."""

import hashlib
import os
import shutil
import socket

import torch.distributed as dist
import torch.multiprocessing

from benchmarks.faults.training import record


def _as_rank(rank, port, *arguments):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", init_method=f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)
    record(*arguments)
    dist.barrier()
    dist.destroy_process_group()


def record_run(run, task, level, folder):
    if "two_ranks" not in run.changes:
        record(run, task, level, folder)
        return
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    torch.multiprocessing.spawn(_as_rank, (port, run, task, level, folder), nprocs=2)


def dumps_of(case, task, level, store, seed=0, recorder=record_run):
    """The target's and the golden dump, recorded unless `store` has them already."""
    folders = []
    for run, is_rerun in zip(case.runs(seed), (not case.target, False)):
        name = repr((run.model, sorted(run.changes), run.steps, run.seed, task, level) + ("again",) * is_rerun)
        folder = store / hashlib.sha256(name.encode()).hexdigest()[:12]
        if not (folder / "done").exists():
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(parents=True)
            recorder(run, task, level, folder)
            (folder / "done").touch()
        folders.append(folder)
    return folders


def miss(case, verdict):
    """Why the verdict is wrong for the case; empty if it is right."""
    first = verdict.causes[0] if verdict.causes else None
    if case.module is None:
        right = verdict.verdict in ("identical", "close")
    else:
        right = first is not None and first.module in case.module.split("|")
        right = right and first.rank == ("on_rank_1" in case.target or "skipped_all_reduce" in case.target)
    if right:
        return ""
    return f"{first.module or 'the root'} ({first.record}): {first.message}" if first else verdict.verdict
