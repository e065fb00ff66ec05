"""Put the statistics of a dump, or of a monitored run, into SQLite, for mindstudio-probe's TensorBoard plugin."""

import argparse
from collections.abc import Iterable, Iterator
from pathlib import Path

from msprobe_core.database.sources import Point, dump_points, monitor_points
from msprobe_core.database.writing import write_trends
from msprobe_core.dump.locations import find_dumps
from msprobe_core.errors import MsprobeError
from msprobe_core.io.cells import printable
from msprobe_core.io.documents import read_document
from msprobe_core.monitor.output.folders import find_folders
from msprobe_core.monitor.v2.tables import find_v2_tables


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--db", type=Path, required=True, metavar="DIR", help="the folder for the databases")
    add("--data", type=Path, required=True, metavar="DIR", help="a dump, or a monitor's output")
    add("--format", type=str.lower, choices=("auto", "dump", "monitor"), default="auto", help="default: what is there")
    add("--mapping", type=Path, metavar="FILE", help='parts of names to replace, as in {"old": "new"}')
    add("--micro_step", type=str.lower, choices=("true", "false"), default="true", help="count micro-batches as steps")
    add("--process_num", type=int, help="accepted for older scripts")


def run(args: argparse.Namespace) -> int:
    mapping = read_document(args.mapping) if args.mapping else {}
    if not isinstance(mapping, dict) or not all(isinstance(text, str) for pair in mapping.items() for text in pair):
        raise MsprobeError(f'{args.mapping} must map text to text, as in {{"decoder.layers": "h"}}.')
    as_steps, sources = args.micro_step == "true", {}
    has_monitor = bool(find_folders(args.data) or find_v2_tables(args.data))
    if args.format == "dump" or (args.format == "auto" and (not has_monitor or any(args.data.glob("step*")))):
        sources["dump"] = dump_points(find_dumps(args.data), as_steps)
    if args.format == "monitor" or (args.format == "auto" and has_monitor):
        sources["monitor"] = monitor_points(args.data, as_steps)
    for kind, points in sources.items():
        path = args.db / f"{kind}_data.trend.db"
        write_trends(path, _renamed(points, mapping), args.data, of_dump=kind == "dump")
        print("Wrote", printable(str(path)))
    return 0


def _renamed(points: Iterable[Point], mapping: dict[str, str]) -> Iterator[Point]:
    for point in points:
        name = point.name
        for old, new in mapping.items():
            name = name.replace(old, new)
        yield point._replace(name=name)
