"""Replay the calls of a dump that met NaN or Inf, and say whether the device or the values are the cause."""

import argparse
from pathlib import Path

from msprobe_core.check.overflow import replay_overflows
from msprobe_core.check.workers.pool import WorkerPool
from msprobe_core.cli.acc_check import add_replay_options, replay_plan
from msprobe_core.compare.combine.nonfinite import unseen_values
from msprobe_core.dump.locations import find_dumps
from msprobe_core.dump.reader import read_dump
from msprobe_core.io.cells import printable


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-api_info",
        "--api_info_file",
        type=Path,
        required=True,
        metavar="DUMP",
        help="a dump.json, or a folder of dumps",
    )
    add_replay_options(parser)


def run(args: argparse.Namespace) -> int:
    plan, count = replay_plan(args), 0
    plan.replay = True
    nothing_found = "No call gave NaN or Inf."
    with WorkerPool(plan) as pool:
        for location in find_dumps(args.api_info_file):
            dump = read_dump(location.path)
            for doubt in unseen_values(dump, location.step, location.rank):
                print(printable(f"Doubt: {doubt}."))
                nothing_found = "Inconclusive: the dump does not show that no call gave NaN or Inf."
            for name, outcome in replay_overflows(dump, pool):
                print(printable(f"step {location.step}, rank {location.rank}, {name}: {outcome}"))
                count += 1
        devices = ", ".join(pool.replayed_on) or "no device"
    print(f"Calls that gave NaN or Inf: {count}, replayed on {devices}." if count else nothing_found)
    return 0
