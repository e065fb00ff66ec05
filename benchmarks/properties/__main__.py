"""Try the verdict's properties on many seeds: python -m benchmarks.properties [--seed 0] [--count 300] [WORD...]"""

import argparse
import sys
import tempfile
import traceback
from collections import Counter
from pathlib import Path

import torch

from benchmarks.properties.checks import PROPERTIES
from benchmarks.properties.scenario import Scenario


def violations(check, scenario):
    try:
        return list(check(scenario))
    except Exception:
        return [traceback.format_exc(limit=-3)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="only the properties whose names contain one of these")
    parser.add_argument("--seed", type=int, default=0, help="the first one")
    parser.add_argument("--count", type=int, default=300, help="of seeds")
    parser.add_argument("--store", type=Path, help="leave the dumps here, to look into a violation")
    args = parser.parse_args()
    chosen = [check for check in PROPERTIES if any(word in check.__name__ for word in args.words or [""])]
    if not chosen:
        parser.error(f"the properties are {', '.join(check.__name__ for check in PROPERTIES)}")
    torch.set_num_threads(1)
    failed = Counter()
    for seed in range(args.seed, args.seed + args.count):
        with tempfile.TemporaryDirectory() as folder:
            scenario = Scenario(seed, args.store or Path(folder))
            for check in chosen:
                if found := violations(check, scenario):
                    failed[check] += 1
                    print(f"{check.__name__}, {scenario}", *found, sep="\n    ", flush=True)
    for check in chosen:
        print(f"{check.__name__}: holds for {args.count - failed[check]} of {args.count} seeds")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
