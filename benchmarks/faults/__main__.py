"""Score the diagnosis: python -m benchmarks.faults [--levels mix L0] [--peer PYTHON_WITH_MINDSTUDIO_PROBE]"""

import argparse
import json
import shutil
import subprocess
import tempfile
from pathlib import Path

from benchmarks.faults import cases
from benchmarks.faults.scoring import dumps_of, miss
from benchmarks.faults.training import DOWNLOADS
from msprobe import compare

GROUPS = {"faults": cases.FAULTS, "healthy pairs": cases.HEALTHY}


def our_misses(chosen, task, level, seed):
    with tempfile.TemporaryDirectory() as store:
        for case in chosen:
            target, golden = dumps_of(case, task, level, Path(store), seed)
            yield miss(case, compare(target, golden))
            for folder in (target, golden) if task == "tensor" else ():
                shutil.rmtree(folder, ignore_errors=True)


def peer_misses(python, chosen, task):
    """mindstudio-probe runs in its own environment and folder, where `msprobe` means mindstudio-probe."""
    everything = cases.HEALTHY + cases.FAULTS
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "benchmarks").symlink_to(Path(__file__).parent.parent)
        numbers = [str(everything.index(case)) for case in chosen]
        subprocess.run([python, "-m", "benchmarks.faults.peer", task, *numbers], cwd=folder, check=True)
        return json.loads((Path(folder) / "misses.json").read_text())


def report(title, chosen, misses, listed):
    missed = {case: why for case, why in zip(chosen, misses, strict=True) if why}
    scores = [
        f"{sum(case in chosen and case not in missed for case in group)}/{sum(case in chosen for case in group)} {name}"
        for name, group in GROUPS.items()
    ]
    print(f"{title}: {', '.join(scores)}", flush=True)
    for case, why in missed.items() if listed else ():
        print(f"    missed {case}\n        got {why}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--levels", nargs="*", default=["mix"])
    parser.add_argument("--tasks", nargs="+", default=["statistics", "tensor"])
    parser.add_argument("--seed", type=int, default=0, help="of the small models' weights and batches")
    parser.add_argument("--no-download", action="store_true", help="leave out the pretrained models")
    parser.add_argument("--peer", help="an interpreter that has mindstudio-probe, torch and transformers")
    args = parser.parse_args()
    chosen = [case for case in cases.HEALTHY + cases.FAULTS if not (args.no_download and case.model in DOWNLOADS)]
    for task in args.tasks:
        for level in args.levels:
            report(f"msprobe, {task}, {level}", chosen, our_misses(chosen, task, level, args.seed), listed=True)
        if args.peer:
            # It cannot record MindSpore on a CPU.
            possible = [case for case in chosen if "mindspore" not in case.target]
            report(f"mindstudio-probe, {task}, mix", possible, peer_misses(args.peer, possible, task), listed=False)


if __name__ == "__main__":
    main()
