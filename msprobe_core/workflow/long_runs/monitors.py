"""`msprobe monitor A B`: the first step in which a statistic of two monitored runs jumps apart."""

import heapq
import math
from collections.abc import Iterable, Iterator
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np

from msprobe_core.account import Doubt
from msprobe_core.compare.combine.outcomes import derive_outcomes
from msprobe_core.compare.traces.course import Course
from msprobe_core.compare.traces.statistics import Statistic, StatisticsWalk
from msprobe_core.compare.verdict import Coverage, Part, TracedSteps, Verdict
from msprobe_core.errors import MsprobeError
from msprobe_core.monitor.alerts.analysis import analyse
from msprobe_core.monitor.output.tables import find_tables, read_rows
from msprobe_core.monitor.output.trends import row_label
from msprobe_core.record.config import Selection
from msprobe_core.workflow.long_runs.traces import write_result
from msprobe_core.workflow.result_folder import staging

# The tables in the order of a step, with its phase. The others come last.
_TABLES = {"param_origin": "forward", "actv": "forward", "actv_grad": "backward"}
_TABLES |= {"grad_unreduced": "backward", "grad_reduced": "backward"}
_SIZES = ("norm", "max", "min", "mean")


class _MonitoredValue(NamedTuple):
    step: int
    statistic: Statistic
    value: float
    scale: float
    """What its error is a share of. A mean may be near zero by chance."""


def compare_monitors(target: Path, golden: Path, output: Path, steps: Selection) -> Verdict:
    with staging(output, "") as stage:
        verdict = Verdict(causes=[], coverage=Coverage())
        ours, theirs = (_rank_folders(path, verdict) for path in (target, golden))
        if ours == theirs:
            verdict.doubts.append(Doubt("same_dump", "both paths lead to one run", "check the two paths"))
        if alone := sorted(ours.keys() ^ theirs.keys()):
            verdict.doubts.append(Doubt("missing_ranks", f"only one run has rank {alone[0]}", "monitor the same ranks"))
        ranks = {rank: _compare_rank(ours[rank], theirs[rank], rank, steps, verdict) for rank in ours if rank in theirs}
        compared = {rank: found for rank, found in ranks.items() if found is not None}
        if not compared:
            raise MsprobeError("The CSV files of the two runs have no statistic of any step and rank in common.")
        verdict.causes = sorted(verdict.causes, key=lambda cause: cause.step)[:1]
        verdict.trace, course = compared[verdict.causes[0].rank if verdict.causes else min(compared)]
        verdict.trace.clean_until = min(found[0].clean_until for found in compared.values())
        verdict.doubts, verdict.notes = list(dict.fromkeys(verdict.doubts)), list(dict.fromkeys(verdict.notes))
        verdict.notes.append("statistics hide small differences. `msprobe diagnose` sees those, and names the call")
        derive_outcomes(verdict)
        write_result(stage.folder, verdict, course, target, golden)
    return verdict


def _rank_folders(path: Path, verdict: Verdict) -> dict[int, Path]:
    analysis = analyse(path, reads_tables=False)
    verdict.doubts += analysis.doubts
    return {folder.rank: folder.path for folder in analysis.folders}


def _compare_rank(
    target: Path, golden: Path, rank: int, steps: Selection, verdict: Verdict
) -> tuple[TracedSteps, Course] | None:
    """The files are read twice: first for their names and steps, so that memory does not grow with the run."""
    statistics: dict[Statistic, None] = {}
    common, lone_steps, lone_rows = [], [], set()
    for step, ours, theirs in _paired_steps(target, golden, steps):
        shared = [statistic for statistic in ours if statistic in theirs]
        statistics.update(dict.fromkeys(shared))
        if shared:
            common.append(step)
            lone_rows |= ours.keys() ^ theirs.keys()
        elif common:  # the steps before those that both have are those that a resumed run lacks
            lone_steps.append(step)
    if not common:
        return None
    if lone_steps:
        verdict.doubts.append(Doubt("missing_steps", f"only one run has step {lone_steps[0]}", "choose steps with -s"))
    _account_for_rows(lone_rows, statistics, verdict)
    order = [*_TABLES]
    ordered = sorted(statistics, key=lambda s: order.index(s.table) if s.table in order else len(order))
    walk = StatisticsWalk(ordered, rank, common[0], common[-1])
    for step, ours, theirs in _paired_steps(target, golden, steps):
        rows = [row for row, statistic in enumerate(ordered) if statistic in ours and statistic in theirs]
        if rows:
            values = np.array([[run[ordered[row]][2:] for row in rows] for run in (ours, theirs)])
            walk.compare(step, np.array(rows), values[..., 0], values[..., 1].max(axis=0))
    walk.add_to(verdict)
    verdict.parts.append(Part(step=common[-1], rank=rank, differs=walk.steps.first_difference is not None))
    return walk.steps, walk.course


def _account_for_rows(lone: set[Statistic], shared: Iterable[Statistic], verdict: Verdict) -> None:
    """An activation that only one run has, such as a mask, counts through the weights' gradients."""
    if not lone:
        return
    labels = {statistic.label for statistic in lone}
    message = f"{len(labels)} of the rows are in one run only, such as {min(labels)}"
    has_gradients = any(statistic.table.startswith("grad_") for statistic in shared)
    if has_gradients and all(statistic.table.startswith("actv") for statistic in lone):
        verdict.notes.append(message)
    else:
        verdict.doubts.append(Doubt("unpaired_rows", message, "monitor both runs with one configuration"))


def _paired_steps(
    target: Path, golden: Path, steps: Selection
) -> Iterator[tuple[int, dict[Statistic, _MonitoredValue], dict[Statistic, _MonitoredValue]]]:
    streams = [
        _readings(side, table, paths)
        for side, folder in enumerate((target, golden))
        for table, paths in find_tables(folder).items()
    ]
    for step, found in groupby(heapq.merge(*streams, key=lambda pair: pair[1].step), lambda pair: pair[1].step):
        sides: tuple[dict[Statistic, _MonitoredValue], ...] = {}, {}
        for side, reading in found:
            statistic = reading.statistic
            while statistic in sides[side]:  # a module that is called again
                statistic = statistic._replace(call=statistic.call + 1)
            sides[side][statistic] = reading
        if step in steps:
            yield step, sides[0], sides[1]


def _readings(side: int, table: str, paths: list[Path]) -> Iterator[tuple[int, _MonitoredValue]]:
    for row in (row for path in paths for row in read_rows(path) if not row.is_empty):
        size = max((abs(row.values[op]) for op in _SIZES if op in row.values), default=0.0)
        for op, value in row.values.items():
            if op != "id" or not math.isnan(value):  # there it stands for "not a single number"
                statistic = Statistic(table, row_label(row.stage, row.name), op, _TABLES.get(table, "optimizer"), 0)
                scale = size if op in _SIZES else max(abs(value), 1.0)
                yield side, _MonitoredValue(row.step, statistic, value, scale)
