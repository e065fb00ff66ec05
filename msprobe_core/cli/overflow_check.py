"""Name the call that made the first NaN or Inf of one run, following communication back across its ranks."""

import argparse
import json
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

from msprobe_core.account import is_clear, outcome_of
from msprobe_core.compare.combine.nonfinite import Origin
from msprobe_core.dump.locations import find_dumps
from msprobe_core.dump.records import as_json
from msprobe_core.dump.stacks import source_lines
from msprobe_core.io.atomic import write_file
from msprobe_core.io.cells import printable
from msprobe_core.plugins import Plugins
from msprobe_core.report.causes import where
from msprobe_core.report.html.single_run import Survey
from msprobe_core.workflow.result_folder import page_of_one_run

_MOST_SHOWN = 3


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-i", "--input_path", type=Path, required=True, help="a dump, or one of its step folders")
    parser.add_argument("-o", "--output_path", type=Path, default=Path("output"), help="default: ./output")
    parser.add_argument(
        "--check", action="store_true", help="exit with 1 if NaN or Inf is found, or values are missing"
    )


def run(args: argparse.Namespace) -> int:
    survey = Survey(find_dumps(args.input_path), Plugins(), stops=True)
    origins, doubts = survey.origins, survey.doubts
    for origin, cause in zip(origins[:_MOST_SHOWN], survey.causes):
        _print(origin, where(cause))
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
    survey.write_page(page := page_of_one_run(args.output_path))
    print(printable(f"Written to {path} and {page}"))
    return int(args.check and not is_clear(outcome_of(origins, doubts, differs=False)))


def _print(origin: Origin, place: str) -> None:
    call = origin.call
    code = source_lines((call.forward or call).stack).get(call.source)
    lines = [f"{origin.message} in {place}", f"  call    {call.name}", f"  source  {call.source or 'unknown'}"]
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
