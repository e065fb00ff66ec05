"""A run's CSV files, reduced to a bounded number of columns of steps, however long the run was."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from msprobe_core.monitor.output.folders import RankFolder
from msprobe_core.monitor.output.tables import TYPES, find_tables, read_rows

_MOST_COLUMNS, _FEWEST_COLUMNS = 2400, 30
_MOST_CELLS = 1_500_000  # a page of some 5 MB

Series = list[float | None]
Table = dict[str, dict[str, Series]]
"""By op and by name."""


@dataclass(frozen=True)
class Trends:
    first: int
    last: int
    stride: int
    """How many steps share a column. It holds their value of the largest magnitude, so that no spike is lost."""
    tables: dict[int, dict[str, Table]]
    """By rank and by type."""


def read_trends(folders: Sequence[RankFolder], spans: Sequence[range] = ()) -> Trends:
    """With `spans`, only from the first of their steps to the last, unless the run has none of those."""
    found = {folder.rank: find_tables(folder.path) for folder in folders}
    files = {(rank, kind): found[rank][kind] for rank in found for kind in TYPES if kind in found[rank]}
    ends = [[*read_rows(paths[0]), *read_rows(paths[-1])] for paths in files.values()]
    steps = [row.step for rows in ends for row in rows]
    if not steps:
        return Trends(0, 0, 1, {})
    first, last = min(steps), max(steps)
    if spans := [span for span in spans if span[0] <= last and span[-1] >= first]:
        first, last = max(first, min(span[0] for span in spans)), min(last, max(span[-1] for span in spans))
    series = sum(len({(row.stage, row.name, op) for row in rows for op in row.values}) for rows in ends)
    columns = max(_FEWEST_COLUMNS, min(_MOST_COLUMNS, _MOST_CELLS // max(series, 1)))
    trends = Trends(first, last, math.ceil((last - first + 1) / columns), {})
    for (rank, kind), paths in files.items():
        if table := _reduce(paths, trends):
            trends.tables.setdefault(rank, {})[kind] = table
    return trends


def row_label(stage: int, name: str) -> str:
    return f"{stage}:{name}" if stage else name


def _reduce(paths: list[Path], trends: Trends) -> Table:
    table: Table = {}
    columns = (trends.last - trends.first) // trends.stride + 1
    for row in (row for path in paths for row in read_rows(path) if trends.first <= row.step <= trends.last):
        label, column = row_label(row.stage, row.name), (row.step - trends.first) // trends.stride
        for op, value in row.values.items():
            if op == "id" and math.isnan(value):  # it stands for "not a single number"
                continue
            by_name = table.setdefault(op, {})
            series = by_name.get(label) or by_name.setdefault(label, [None] * columns)
            known = series[column]
            if known is None or abs(value) > abs(known) or math.isnan(value):
                series[column] = value
    return table
