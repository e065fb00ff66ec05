"""Keep pairs of dumps with their right answers, and score the verdicts. This imports no framework."""

import argparse
import re
import shutil
import tempfile
from collections import Counter
from contextlib import nullcontext
from pathlib import Path

import msgspec

from msprobe import MsprobeError, compare

RIGHT = {True: "named first", False: "clear"}
NEAR_LINES = 2


class Trial(msgspec.Struct):
    name: str
    target: str
    """The dump's folder, beside the list of trials."""
    golden: str
    modules: list[str]
    """The first cause may name any of these. A healthy pair has none."""
    truth: str
    """How far the results really differ."""
    is_dropped: bool = False
    """The fault changed no result by more than rounding does, so no verdict is right or wrong. It has no dump."""
    source: str = ""
    """`file name:line` of the fault, where it has one."""


def parse_arguments(description, models):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"only these, of {', '.join(models)}")
    parser.add_argument("-k", "--match", default="", metavar="REGEX", help="compare only the trials with such a name")
    parser.add_argument("--levels", nargs="+", default=["mix"], choices=["L0", "L1", "mix"])
    parser.add_argument("--seed", type=int, default=0, help="of the weights, the inputs and the faults")
    parser.add_argument("--store", type=Path, help="keep the dumps here, and reuse those that it has")
    parser.add_argument("-v", "--verbose", action="store_true", help="print the right verdicts too")
    args = parser.parse_args()
    if unknown := set(args.models) - set(models):
        parser.error(f"there is no model {', '.join(sorted(unknown))}; choose from {', '.join(models)}")
    args.models = args.models or list(models)
    return args


def run(args, record):
    """Score each level and return the exit status. `record(model, seed, level, folder)` returns the trials."""
    is_all_right = True
    for level in args.levels:
        tally, details = Counter(), Counter()
        for model in args.models:
            with nullcontext(args.store) if args.store else tempfile.TemporaryDirectory() as store:
                folder = Path(store, f"seed{args.seed}", level, model)
                for trial in _stored(folder, record, model, args.seed, level):
                    if re.search(args.match, trial.name):
                        tally[bool(trial.modules), _score(trial, folder, args.verbose, details)] += 1
        _summarise(level, tally)
        if details:
            print(
                f"{level}: {details['near']} of {details['faults']} faults within {NEAR_LINES} lines;"
                f" {details['lists of ops']} explained by the lines that one run alone has"
            )
        is_all_right &= bool(tally) and all(outcome in (RIGHT[is_fault], "dropped") for is_fault, outcome in tally)
    return int(not is_all_right)


def _stored(folder, record, *arguments):
    listing = folder / "trials.json"
    if not listing.exists():
        shutil.rmtree(folder, ignore_errors=True)  # what an interrupted recording left
        folder.mkdir(parents=True)
        listing.write_bytes(msgspec.json.format(msgspec.json.encode(record(*arguments, folder))))
    return msgspec.json.decode(listing.read_bytes(), type=list[Trial])


def outcome_of(trial, result):
    if result.verdict == "inconclusive":
        return "inconclusive"
    if not trial.modules:
        return "false alarm" if result.causes else "clear"
    if not result.causes:
        return "false all-clear"
    return "named first" if result.causes[0].module in trial.modules else "misplaced"


def is_near(trial, cause):
    """Whether the cause names the fault's module and, within a few, its line."""
    file, _, line = trial.source.rpartition(":")
    named_file, _, named_line = cause.source.rpartition(":")
    is_in_file = cause.module in trial.modules and Path(named_file).name == file
    return is_in_file and abs(int(named_line) - int(line)) <= NEAR_LINES


def _score(trial, folder, is_verbose, details):
    if trial.is_dropped:
        return "dropped"
    target, golden = folder / trial.target, folder / trial.golden
    try:
        result = compare(target, golden, workers=1)
        outcome, got = outcome_of(trial, result), _described(result)
        if trial.source and trial.modules:
            first = result.causes[:1]
            details["faults"] += 1
            details["near"] += sum(is_near(trial, cause) for cause in first)
            details["lists of ops"] += sum("ops" in cause.evidence for cause in first)
    except MsprobeError as error:
        outcome, got = "refused", str(error)
    if outcome != RIGHT[bool(trial.modules)]:
        lines = f"truth: {trial.truth}", f"got:   {got}", f"msprobe compare -tp {target} -gp {golden}"
        print(f"{outcome.upper()}: {trial.name}", *lines, sep="\n    ", flush=True)
    elif is_verbose:
        print(f"{outcome}: {trial.name}\n    {got}", flush=True)
    return outcome


def _described(result):
    if not result.causes:
        return "; ".join([result.verdict, *result.details.notes])
    first = result.causes[0]
    place = f"{first.phase}, {first.record}, {Path(first.source).name}"
    return f"{result.verdict} in {first.module!r} ({place}): {first.message}"


def _summarise(level, tally):
    def line(is_fault, title, misses):
        total = sum(count for key, count in tally.items() if key[0] == is_fault and key[1] != "dropped")
        counts = ", ".join(f"{miss}: {tally[is_fault, miss]}" for miss in (*misses, "inconclusive", "refused"))
        return f"{level}: {tally[is_fault, RIGHT[is_fault]]} of {total} {title} {RIGHT[is_fault]}; {counts}"

    print(line(True, "faults", ("false all-clear", "misplaced")))
    print(line(False, "healthy pairs", ("false alarm",)))
    print(f"{level}: {tally[True, 'dropped']} more faults were dropped, as they change no result beyond rounding")
