"""Compare 256 ranks of a tensor- and data-parallel run with one process, on Dask: python -m benchmarks.many_ranks"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

from distributed import Client, LocalCluster

from benchmarks.layouts.cases import Case
from benchmarks.layouts.replicas import FAULTY
from benchmarks.layouts.runs import record
from benchmarks.layouts.scoring import miss
from msprobe import compare

TENSOR_PARALLEL = 4


def cases(ranks):
    replicas, faulty = ranks // TENSOR_PARALLEL, ranks // 2 + 1
    golden = f"replicas sequences={2 * replicas}"
    target = f"{golden} tp={TENSOR_PARALLEL} replicas={replicas}"
    return {
        "healthy": Case(target, golden),
        "one wrong epsilon": Case(f"{target} eps_on_rank={faulty}", golden, "", FAULTY, faulty),
    }


def on_cluster(target, golden, output):
    """The result, the wall time, and the CPU time of all workers and the peak memory of the largest."""

    def usage():
        status = Path("/proc/self/status").read_text()
        return time.process_time(), int(status.partition("VmHWM:")[2].split()[0]) * 1024

    options = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with LocalCluster(**options) as cluster, Client(cluster) as client:
        before, began = client.run(usage), time.perf_counter()
        result = compare(target, golden, output, scheduler=cluster.scheduler_address)
        wall, after = time.perf_counter() - began, client.run(usage)
    cpu = sum(after[worker][0] - before[worker][0] for worker in after)
    return result, wall, cpu, max(peak for _, peak in after.values())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=256, help=f"a multiple of {TENSOR_PARALLEL}")
    parser.add_argument("--store", type=Path, help="keep the dumps here, and reuse those that it has")
    args = parser.parse_args()
    chosen, misses = cases(args.ranks), 0
    with tempfile.TemporaryDirectory() as scratch:
        store = args.store or Path(scratch)
        record([run for case in chosen.values() for run in case.runs], store, "L0")
        print("| Run | Verdict | Wall time | Workers' CPU time | A worker's peak memory |\n|---|---|---|---|---|")
        for name, case in chosen.items():
            dumps = (run.folder(store, "L0") / "dump" for run in case.runs)
            result, wall, cpu, peak = on_cluster(*dumps, Path(scratch) / name)
            assert len(result.details.layout.target.ranks) == args.ranks
            said = "".join(f" in {cause.module} on rank {cause.rank}" for cause in result.causes[:1])
            said = f"WRONG: {why}" if (why := miss(case, result)) else result.verdict + said
            misses += bool(why)
            print(f"| {name} | {said} | {wall:.1f} s | {cpu:.1f} s | {peak / 1e6:.0f} MB |", flush=True)
    return misses


if __name__ == "__main__":
    sys.exit(main())
