"""Score comparisons of runs of different shape: python -m benchmarks.layouts [--level mix] [--only WORD ...]"""

import argparse
import tempfile
from pathlib import Path

from benchmarks.layouts import cases
from benchmarks.layouts.runs import record
from benchmarks.layouts.scoring import mislabelled, miss
from msprobe import compare


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--level", default="L0", choices=("L0", "mix"))
    parser.add_argument("--only", nargs="+", default=[""], metavar="WORD", help="the cases whose runs have such a word")
    parser.add_argument("--no-download", action="store_true", help="leave out SmolLM2")
    parser.add_argument("--store", type=Path, help="a folder that keeps the dumps for the next time")
    parser.add_argument("--verbose", action="store_true", help="print what the right verdicts say too")
    args = parser.parse_args()
    chosen = [
        case
        for case in cases.HEALTHY + cases.FAULTS
        if any(word in f"{case.target} | {case.golden}" for word in args.only)
        and not (args.no_download and "smollm2" in case.target)
    ]
    with tempfile.TemporaryDirectory() as scratch:
        store = args.store or Path(scratch)
        record([run for case in chosen for run in case.runs], store, args.level)
        scores = {case: _score(case, store, args.level, args.verbose) for case in chosen}
    healthy, faults = ([scores[case] for case in chosen if (case.rule is None) == kind] for kind in (True, False))
    print(f"{healthy.count('right')} of {len(healthy)} healthy pairs pass")
    print(f"{faults.count('right')} of {len(faults)} faults are named first, and {faults.count('passed')} are passed")


def _score(case, store, level, verbose):
    target, golden = (run.folder(store, level) for run in case.runs)
    if why := mislabelled(case, target, golden):
        print(f"MISLABELLED {case.target} | {case.golden}: {why}")
        return "mislabelled"
    result = compare(target / "dump", golden / "dump")
    if why := miss(case, result):
        print(f"MISSED {case.target} | {case.golden}\n    {why}", flush=True)
        return "passed" if result.verdict in ("identical", "close") else "missed"
    if verbose:
        said = (
            result.causes[0].message if result.causes else result.details.layout and result.details.layout.description
        )
        print(f"{case.target} | {case.golden}\n    {said}", flush=True)
    return "right"


if __name__ == "__main__":
    main()
