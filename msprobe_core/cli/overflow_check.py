"""Name the call that made the first NaN or Inf of one run, following communication back across its ranks."""

import argparse
import json
import time
from collections import defaultdict
from itertools import groupby
from pathlib import Path
from typing import Any

from msprobe_core.account import Doubt, is_clear, outcome_of
from msprobe_core.compare.combine.nonfinite import Origin, trace_nonfinite, unseen_values
from msprobe_core.dump.locations import Location, find_dumps
from msprobe_core.dump.reader import read_dump
from msprobe_core.dump.records import Dump, as_json
from msprobe_core.dump.stacks import source_lines
from msprobe_core.io.atomic import write_file
from msprobe_core.io.cells import printable

_MOST_SHOWN = 3


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-i", "--input_path", type=Path, required=True, help="a dump, or one of its step folders")
    parser.add_argument("-o", "--output_path", type=Path, default=Path("output"), help="default: ./output")
    parser.add_argument(
        "--check", action="store_true", help="exit with 1 if NaN or Inf is found, or values are missing"
    )


def run(args: argparse.Namespace) -> int:
    origins: list[Origin] = []
    doubts: list[Doubt] = []

    def read(place: Location) -> tuple[int, Dump]:
        dump = read_dump(place.path)
        doubts.extend(unseen_values(dump, place.step, place.rank))
        return place.rank, dump

    for step, places in groupby(find_dumps(args.input_path), lambda place: place.step):
        origins = trace_nonfinite(map(read, places))
        for origin in origins[:_MOST_SHOWN]:
            _print(origin, step)
        if origins:
            break
    if not origins and doubts:
        print("Inconclusive: the dump does not show that the run is free of NaN and Inf.")
    elif not origins:
        print("No NaN or Inf in the recorded calls, other than in masks and uninitialised memory.")
    for doubt in doubts[:_MOST_SHOWN]:
        print(printable(f"Doubt: {doubt}."))
    by_rank = defaultdict(list)
    for origin in origins:
        by_rank[f"rank_{origin.rank}"].append(_described(origin))
    path = args.output_path / f"anomaly_analyze_{time.time_ns()}.json"
    write_file(path, json.dumps(by_rank, indent=1))
    print(f"Written to {path}")
    return int(args.check and not is_clear(outcome_of(origins, doubts, differs=False)))


def _print(origin: Origin, step: int) -> None:
    call = origin.call
    phase = "backward" if call.is_backward else "forward"
    where = f"{call.module or 'the root'} ({phase}, step {step}, rank {origin.rank})"
    code = source_lines((call.forward or call).stack).get(call.source)
    lines = [f"{origin.message} in {where}", f"  call    {call.name}", f"  source  {call.source or 'unknown'}"]
    if code:
        lines.append(f"          {code}")
    print(*map(printable, lines), sep="\n")


def _described(origin: Origin) -> dict[str, Any]:
    """mindstudio-probe's keys, then ours."""
    call = origin.call
    forward = call.forward or call
    data_keys = ("input_args", "input_kwargs", "input", "output")
    return {
        "op_name": call.name,
        "data_info": {key: value for key, value in as_json(call.record).items() if key in data_keys},
        "construct_info": [ancestor.name for ancestor in reversed(forward.ancestors()) if not ancestor.is_frame]
        + [call.name],
        "stack_info": forward.stack,
        "module": call.module,
        "source": call.source,
        "message": origin.message,
    }
