"""Score the diagnosis on bugs from public reports: python -m benchmarks.public_bugs [NAME...] [--store DIR]"""

import argparse
import re
import sys
import tempfile
from collections import Counter
from contextlib import nullcontext
from pathlib import Path

from benchmarks.public_bugs.cases import CASES
from msprobe import compare


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"only these, of {', '.join(CASES)}")
    parser.add_argument("--store", type=Path, help="keep the dumps here, and reuse those that it has")
    parser.add_argument("--record-only", action="store_true", help="record and check the premises; compare nothing")
    args = parser.parse_args()
    if unknown := set(args.names) - set(CASES):
        parser.error(f"there is no case {', '.join(sorted(unknown))}; choose from {', '.join(CASES)}")
    return args


def stored_premise(case, folder):
    """How far the results really differ. The case is recorded unless the folder has it whole."""
    premise = folder / "premise.txt"
    if not premise.exists():
        from benchmarks.public_bugs.runs import record_case  # a full store is scored without any framework

        premise.write_text(record_case(case, folder))
    return premise.read_text()


def described(result):
    return result.verdict + "".join(f" in {cause.module!r}: {cause.message}" for cause in result.causes[:1])


def score(case, folder):
    bug, twin = (compare(folder / run, folder / "golden", workers=1) for run in ("bug", "twin"))
    is_named = bool(bug.causes) and bug.causes[0].module in case.modules
    is_useful = is_named and bool(re.search(case.reason, bug.causes[0].message, re.IGNORECASE))
    outcome = "useful reason" if is_useful else "named first" if is_named else "MISSED"
    print(f"    report    {case.report}")
    print(f"    expected  {' or '.join(map(repr, case.modules))}, with a reason like /{case.reason}/")
    print(f"    bug       [{outcome}] {described(bug)}")
    print(f"    twin      {described(twin)}", flush=True)
    return {
        "named first": is_named,
        "useful reasons": is_useful,
        "false all-clears": bug.verdict in ("identical", "close"),
        "false alarms": bool(twin.causes) and twin.verdict != "inconclusive",
        "inconclusive twins": twin.verdict == "inconclusive",
    }


def main():
    args = parse_arguments()
    names, totals = args.names or list(CASES), Counter()
    with nullcontext(args.store) if args.store else tempfile.TemporaryDirectory() as store:
        for name in names:
            folder = Path(store, name)
            print(f"{name}: {stored_premise(CASES[name], folder)}", flush=True)
            if not args.record_only:
                totals.update(score(CASES[name], folder))
    if args.record_only:
        return 0
    print(f"Of {len(names)} cases:", ", ".join(f"{count:d} {title}" for title, count in totals.items()))
    return int(totals["useful reasons"] < len(names) or totals["false alarms"] + totals["inconclusive twins"] > 0)


if __name__ == "__main__":
    sys.exit(main())
