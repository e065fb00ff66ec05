"""The statistics of a dump or of a monitor's files, as one stream of points."""

import logging
import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from msprobe_core.dump.locations import Location
from msprobe_core.dump.reader import read_dump
from msprobe_core.dump.records import Call
from msprobe_core.monitor.output.folders import RankFolder, find_folders, latest_run
from msprobe_core.monitor.output.rows import MonitorRow
from msprobe_core.monitor.output.tables import MAIN_TYPES, find_tables, read_rows
from msprobe_core.monitor.v2.tables import find_v2_tables, read_v2_rows

log = logging.getLogger("msprobe")

DUMP_METRICS = ("forward", "backward", "recompute", "parameters_grad")


class Point(NamedTuple):
    rank: int
    step: int
    name: str
    stage: int
    micro: int
    metric: str
    values: dict[str, float]


def dump_points(locations: Sequence[Location], micro_as_steps: bool) -> Iterator[Point]:
    """With `micro_as_steps`, the micro-batches of each rank are numbered on from 0."""
    passed: Counter[int] = Counter()
    for location in locations:
        dump = read_dump(location.path)
        for problem in dump.problems:
            log.warning("msprobe: %s is incomplete: %s.", location.path, problem)
        places = _micro_batches(dump.calls) if micro_as_steps else {}
        first = passed[location.rank] if micro_as_steps else location.step
        passed[location.rank] += 1 + max((micro for micro, _ in places.values()), default=0)
        for call in (call for call in dump.listed if call.kind != "debug"):
            micro, number = places.get(call, (0, call.number))
            metric = "backward" if call.is_backward else "recompute" if call.is_recompute else "forward"
            metric = call.kind if call.kind == "parameters_grad" else metric
            for leaf in (leaf for leaf in call.leaves if leaf.is_float and leaf.tensor.norm is not None):
                name = f"{_label(call)}.{re.sub(r'^kwargs', 'input', leaf.path)}"
                values = {op: getattr(leaf.tensor, op) for op in ("norm", "max", "min", "mean")}
                yield Point(location.rank, first + micro, name, 0, number, metric, values)


def monitor_points(
    root: Path, micro_as_steps: bool, types: Sequence[str] = MAIN_TYPES, times: Sequence[str | None] = ()
) -> Iterator[Point]:
    tables = [
        (folder.rank, path, kind, end)
        for folder, end in _one_training(find_folders(root, *times))
        for kind, paths in find_tables(folder.path).items()
        for path in paths
        if kind in types
    ]

    def rows() -> Iterator[tuple[int, str, MonitorRow]]:
        yield from ((rank, kind, row) for rank, path, kind, end in tables for row in read_rows(path) if row.step < end)
        yield from ((rank, *typed) for rank, path in find_v2_tables(root) for typed in read_v2_rows(path))

    count = 1 + max((row.micro or 0 for _, _, row in rows()), default=0) if micro_as_steps else 1
    for rank, kind, row in rows():
        micro = row.micro or 0
        step, micro = (row.step * count + micro, 0) if micro_as_steps else (row.step, micro)
        if row.values:
            yield Point(rank, step, row.name, max(row.stage, 0), micro, kind, row.values)


def _one_training(folders: list[RankFolder]) -> list[tuple[RankFolder, float]]:
    """The latest run and those that it resumed, earliest first, each with the step at which the next takes over."""
    chosen: list[tuple[RankFolder, float]] = []
    end = math.inf
    while folders:
        run = latest_run(folders)
        folders = [folder for folder in folders if folder not in run]
        firsts = [paths[0] for folder in run for paths in find_tables(folder.path).values()]
        first = min((row.step for path in firsts for row in read_rows(path)), default=math.inf)
        if first < end:
            chosen = [(folder, end) for folder in run] + chosen
            manifest = run[0].manifest()
            is_from_scratch = manifest and manifest.watched and not manifest.watched.start_iteration
            end = 0 if is_from_scratch else first
        elif first < math.inf:
            log.warning("msprobe: leaving out the run of %s, whose steps a later run repeats.", run[0].path)
    return chosen


def _label(call: Call) -> str:
    path = call.module if call.kind in ("module", "parameters_grad") else ""
    return ".".join(filter(None, (call.prefix, path, call.op)))


def _micro_batches(calls: Sequence[Call]) -> dict[Call, tuple[int, int]]:
    """Each call's micro-batch, and its number there. A micro-batch is a call of the first outermost module."""
    places: dict[Call, tuple[int, int]] = {}
    counts: Counter[tuple[int, str, str]] = Counter()
    roots = [call for call in calls if call.kind == "module" and not (call.parent or call.is_backward)]
    roots = [root for root in roots if _label(root) == _label(roots[0]) and not root.is_recompute]
    micros, micro = {root: index for index, root in enumerate(roots)}, 0
    for call in calls:
        if call.forward in places and call.kind != "parameters_grad":
            places[call] = places[call.forward]
        else:
            micro = micros.get([call, *call.ancestors()][-1], micro)
            key = micro, _label(call), f"{call.kind} {call.is_backward} {call.is_recompute}"
            places[call] = micro, counts[key]
            counts[key] += 1
    return places
