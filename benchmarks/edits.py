"""Change, drop or add one statement of a random program: python -m benchmarks.edits [--seed 0] [--count 300]

If that moves any result, the verdict must not be clear. The unedited program, in float32 against float64, must be.
"""

import argparse
import random
import sys
import tempfile
from collections import Counter
from pathlib import Path

import torch

from benchmarks.properties.programs import distance, edited, random_program, run
from msprobe import compare
from msprobe.pytorch import PrecisionDebugger

BEYOND_ROUNDING = 1e-2
LEVELS = ("L0", "L1", "mix")


def trial(seed, folder):
    """What went wrong with this seed's edit and with its healthy twin, by kind."""
    draw = random.Random(seed)
    level, program = LEVELS[seed % len(LEVELS)], random_program(draw)

    def record(name, version, dtype):
        return run(version, dtype, PrecisionDebugger(dump_path=folder / name, level=level))

    golden = record("golden", program, torch.float64)
    misses = {}
    is_stable = distance(record("twin", program, torch.float32), golden) < 1e-4
    if is_stable and not (result := compare(folder / "twin", folder / "golden", workers=1)):
        misses["false alarm"] = f"{program} at {level}: {result!r}"
    for attempt in range(20):
        version, edit = edited(program, draw)
        if (error := distance(record(f"edit{attempt}", version, torch.float32), golden)) > BEYOND_ROUNDING:
            if result := compare(folder / f"edit{attempt}", folder / "golden", workers=1):
                misses["false all-clear"] = f"{edit} moves a result by {error:.1e} in {program} at {level}: {result!r}"
            return misses
    return misses | {"no edit": f"none moves a result of {program}"}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="the first one")
    parser.add_argument("--count", type=int, default=300, help="of seeds")
    args = parser.parse_args()
    torch.set_num_threads(1)
    tally = Counter()
    for seed in range(args.seed, args.seed + args.count):
        with tempfile.TemporaryDirectory() as folder:
            misses = trial(seed, Path(folder))
        tally.update(misses.keys())
        for kind, text in misses.items():
            print(f"{kind.upper()}, seed {seed}: {text}", flush=True)
    print(f"{args.count} programs: {tally['false all-clear']} false all-clears, {tally['false alarm']} false alarms")
    return int(bool(tally))


if __name__ == "__main__":
    sys.exit(main())
