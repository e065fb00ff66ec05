"""Name the call that made the first NaN or Inf of one run, following communication back across its ranks."""

import argparse
import json
import time
from collections import defaultdict
from itertools import groupby
from pathlib import Path
from typing import Any

from msprobe_core.compare.combine.nonfinite import Origin, trace_nonfinite
from msprobe_core.dump.locations import find_dumps
from msprobe_core.dump.reader import read_dump
from msprobe_core.dump.records import as_json
from msprobe_core.dump.stacks import source_lines
from msprobe_core.io.atomic import write_file
from msprobe_core.io.cells import printable

_MOST_SHOWN = 3


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-i", "--input_path", type=Path, required=True, help="a dump, or one of its step folders")
    parser.add_argument("-o", "--output_path", type=Path, default=Path("output"), help="default: ./output")
    parser.add_argument("--check", action="store_true", help="exit with 1 if NaN or Inf is found")


def run(args: argparse.Namespace) -> int:
    origins: list[Origin] = []
    for step, places in groupby(find_dumps(args.input_path), lambda place: place.step):
        origins = trace_nonfinite((place.rank, read_dump(place.path)) for place in places)
        for origin in origins[:_MOST_SHOWN]:
            _print(origin, step)
        if origins:
            break
    else:
        print("No NaN or Inf in the recorded calls, other than in masks and uninitialised memory.")
    by_rank = defaultdict(list)
    for origin in origins:
        by_rank[f"rank_{origin.rank}"].append(_described(origin))
    path = args.output_path / f"anomaly_analyze_{time.time_ns()}.json"
    write_file(path, json.dumps(by_rank, indent=1))
    print(f"Written to {path}")
    return int(args.check and bool(origins))


def _print(origin: Origin, step: int) -> None:
    call = origin.call
    phase = "backward" if call.is_backward else "forward"
    where = f"{call.module or 'the root'} ({phase}, step {step}, rank {origin.rank})"
    code = source_lines((call.forward or call).stack).get(call.source)
    lines = [f"{origin.message} in {where}", f"  call    {call.name}", f"  source  {call.source or 'unknown'}"]
    print(*map(printable, lines + [f"          {code}"] * bool(code)), sep="\n")


def _described(origin: Origin) -> dict[str, Any]:
    """mindstudio-probe's keys, then ours."""
    call = origin.call
    forward = call.forward or call
    data_keys = ("input_args", "input_kwargs", "input", "output")
    return {
        "op_name": call.name,
        "data_info": {key: value for key, value in as_json(call.record).items() if key in data_keys},
        "construct_info": [one.name for one in reversed(forward.ancestors()) if not one.is_frame] + [call.name],
        "stack_info": forward.stack,
        "module": call.module,
        "source": call.source,
        "message": origin.message,
    }
