"""Score vLLM against transformers: python -m benchmarks.engines [--store FOLDER] [--only MODEL ...]"""

import argparse
import sys
import tempfile
from pathlib import Path

from benchmarks.engines.cases import FAULTS, HEALTHY, MODELS, miss
from msprobe import compare


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", default=MODELS, choices=MODELS)
    parser.add_argument("--store", type=Path, help="a folder that keeps the dumps for the next time")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        store = args.store or Path(scratch)
        missed = sum(_score(name, store) for name in args.only)
    sys.exit(bool(missed))


def _score(name, store):
    if not (store / name).exists():
        from benchmarks.engines.runs import record

        record(name, store)
    missed = []
    for fault in (HEALTHY, *FAULTS):
        if why := miss(fault, compare(store / name / fault / "target", store / name / fault / "golden")):
            print(f"MISSED {name} {fault}\n    {why}", flush=True)
            missed.append(fault)
    named = len(FAULTS.keys() - missed)
    print(f"{name}: the healthy run {'fails' if HEALTHY in missed else 'passes'}; {named} of {len(FAULTS)} faults")
    return len(missed)


if __name__ == "__main__":
    main()
