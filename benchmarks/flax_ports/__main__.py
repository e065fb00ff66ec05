"""Score JAX ports against their PyTorch originals: python -m benchmarks.flax_ports [PATTERN] [--level L0]"""

import argparse
import re
import sys
import tempfile
from collections import Counter
from pathlib import Path

from benchmarks.flax_ports.cases import CASES
from benchmarks.flax_ports.runs import Bench, outcome


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="only the cases whose names match")
    parser.add_argument("--level", choices=("L0", "mix"), default="mix")
    args, tally = parser.parse_args(), Counter()
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(Path(folder), args.level)
        for name in filter(re.compile(args.pattern).search, CASES):
            result = bench.compare(CASES[name])
            found = outcome(CASES[name], result)
            tally[found] += 1
            reasons = [f"{cause.module!r}, {cause.phase}: {cause.message}" for cause in result.causes]
            reasons += [doubt.message for doubt in result.doubts]
            print(f"[{found}] {name}: {result.verdict}", *reasons[:1], flush=True)
    print(", ".join(f"{count} {found}" for found, count in tally.items()))
    return int(any(found.isupper() for found in tally))


if __name__ == "__main__":
    sys.exit(main())
