"""compare_result.csv: a row for each value of the target run, in mindstudio-probe's columns.

A worker writes a draft, which is the table unless the verdict changes some of its results.
"""

import csv
from collections.abc import Hashable, Iterator
from itertools import count
from pathlib import Path

from msprobe_core.compare.pair.mapping.row_names import row_name
from msprobe_core.dump.records import Leaf
from msprobe_core.io.tables import all_quoted, quoted
from msprobe_core.report.beyond_rounding import ObservedColumns
from msprobe_core.report.tables.columns import ABSENT, Value, columns, measurements, mode_of, usual_measurements
from msprobe_core.report.tables.custom_columns import Metrics, custom_cells
from msprobe_core.report.tables.results import Marks, RowMarker, Settlement
from msprobe_core.report.tables.rows import Row, TableRows

_BLOCK = 1 << 18  # bytes of a draft in memory at a time
_LONGEST_CELL = 1 << 30  # a name or a stack may have any length


def write_draft(path: Path, rows: TableRows, observed: ObservedColumns, metrics: Metrics) -> Marks:
    draft = _Draft(observed, metrics)
    with path.open("w", encoding="utf-8", newline="") as file:
        file.write(draft.header)
        file.writelines(map(draft.lines, rows.batches()))
    return draft.marker.marks


def settle(draft: Path, path: Path, marks: Marks, settlement: Settlement) -> None:
    results = enumerate(zip(marks.written, map(settlement.of, marks.distinct)))
    changes = {number: (f",{old}".encode(), f",{new}".encode()) for number, (old, new) in results if old != new}
    if not changes:
        if not path.exists():  # a cluster repeats the task of a worker that died
            draft.rename(path)
        return
    with draft.open("rb", _BLOCK) as source, path.open("wb", _BLOCK) as file:
        file.write(source.readline())
        for line, change in zip(source, map(changes.get, marks.at), strict=True):
            # An open result holds a single quotation mark, so it cannot stand inside one of the cells after it.
            file.write(change[1].join(line.rsplit(change[0], 1)) if change else line)


def read_rows(path: Path) -> Iterator[list[str]]:
    """The header, then the rows, of a table that `settle` wrote."""
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))
    with path.open(encoding="utf-8", newline="") as file:
        yield from csv.reader(file)


class _Draft:
    def __init__(self, observed: ObservedColumns, metrics: Metrics) -> None:
        diagnosis = observed.diagnosis
        self._target, self._golden, self._ruler = diagnosis.target, diagnosis.golden, diagnosis.ruler
        self._mode = mode_of(self._target, self._golden)
        self._metrics = metrics if self._mode == "tensor" else {}
        stacks = {id(call.stack): call.stack for call in self._target.calls if call.stack}
        self._stacks = {key: quoted(str(frames)) for key, frames in stacks.items()}
        self.header = ",".join(columns(self._mode, bool(self._stacks), self._metrics)) + "\n"
        self.marker = RowMarker(observed)

    def lines(self, rows: list[Row]) -> str:
        cells = [
            all_quoted([row_name(leaf) for leaf, _ in rows]),
            [name or ABSENT for name in all_quoted([row_name(golden) if golden else "" for _, golden in rows])],
            self._measurements(rows),
            self.marker.results(rows),
        ]
        if self._stacks:
            cells.append(self._stack_cells(rows))
        if self._mode == "tensor":
            cells.append([quoted(str([_file(leaf), _file(golden)])) for leaf, golden in rows])
        return "\n".join([*map(",".join, zip(*cells)), ""])

    def _measurements(self, rows: list[Row]) -> list[str]:
        """Most pairs of values stand in several rows, near each other. Only the first is measured."""
        keys: list[Hashable] = [
            # The reader shares equal values that have no origin.
            (
                leaf.tensor.origin or id(leaf.plain or leaf.tensor),
                golden and (golden.tensor.origin or id(golden.plain or golden.tensor)),
            )
            for leaf, golden in rows
        ]
        if self._mode == "tensor":
            keys = [
                (key, not leaf.data_name, golden and not golden.data_name) for key, (leaf, golden) in zip(keys, rows)
            ]
        firsts: dict[Hashable, int] = {}
        first_of_row = list(map(firsts.setdefault, keys, count()))
        distinct = [rows[first] for first in firsts.values()]
        usual = usual_measurements(distinct) if self._mode == "statistics" else [None] * len(distinct)
        cells = {first: text or self._measure(*rows[first]) for first, text in zip(firsts.values(), usual)}
        return list(map(cells.__getitem__, first_of_row))

    def _measure(self, leaf: Leaf, golden: Leaf | None) -> str:
        custom = custom_cells(self._metrics, (self._target, leaf), (self._golden, golden))
        return measurements(self._mode, Value(leaf), Value(golden), self._ruler, custom)

    def _stack_cells(self, rows: list[Row]) -> list[str]:
        """A record's stack is in its first row."""
        calls, stack_of = [leaf.call for leaf, _ in rows], self._stacks.get
        return [
            ABSENT if call is last else stack_of(id(call.stack), ABSENT) for call, last in zip(calls, [None, *calls])
        ]


def _file(leaf: Leaf | None) -> str:
    return ABSENT if leaf is None else leaf.data_name or "-1"
