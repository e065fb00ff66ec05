"""compare_result.csv: a row for each value of the target run, in mindstudio-probe's columns.

All but the results follows from the pairing, so a draft is written while the diagnosis is still at work.
"""

import csv
from collections.abc import Hashable, Iterator, Sequence
from itertools import islice
from pathlib import Path

from msprobe_core.compare.measure.ruler import Ruler
from msprobe_core.compare.pair.mapping.row_names import row_name
from msprobe_core.dump.records import Leaf
from msprobe_core.io.tables import all_quoted, quoted
from msprobe_core.report.tables.columns import ABSENT, Value, columns, measurements, mode_of, usual_measurements
from msprobe_core.report.tables.custom_columns import Metrics, custom_cells
from msprobe_core.report.tables.results import Marks, Settlement
from msprobe_core.report.tables.rows import Row, TableRows

_OPEN = "\0"  # stands for a row's result; it is in no cell, since cells hold only printable text
_BLOCK = 1 << 18  # bytes of a draft in memory at a time
_LONGEST_CELL = 1 << 30  # a name or a stack may have any length


def write_draft(path: Path, rows: TableRows, ruler: Ruler, metrics: Metrics) -> None:
    """Write the table without its results."""
    with path.open("w", encoding="utf-8", newline="") as file:
        file.writelines(_Draft(rows, ruler, metrics).texts())


def settle(draft: Path, path: Path, marks: Marks, settlement: Settlement) -> None:
    decided = [settlement.of(mark).encode() for mark in marks.distinct]
    results = map(decided.__getitem__, marks.at)
    with draft.open("rb") as source, path.open("wb") as file:
        while block := source.read(_BLOCK):
            between = block.split(_OPEN.encode())
            pieces = [b""] * (2 * len(between) - 1)
            pieces[::2], pieces[1::2] = between, islice(results, len(between) - 1)
            file.write(b"".join(pieces))


def read_rows(path: Path) -> Iterator[list[str]]:
    """The header, then the rows, of a table that `settle` wrote."""
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))
    with path.open(encoding="utf-8", newline="") as file:
        yield from csv.reader(file)


class _Draft:
    def __init__(self, rows: TableRows, ruler: Ruler, metrics: Metrics) -> None:
        self._rows, self._ruler = rows, ruler
        self._target, self._golden = rows.pairing.target.dump, rows.pairing.golden.dump
        self._mode = mode_of(self._target, self._golden)
        self._metrics = metrics if self._mode == "tensor" else {}
        stacks = {id(call.stack): call.stack for call in self._target.calls if call.stack}
        self._stacks = {key: f",{quoted(str(frames))}" for key, frames in stacks.items()}

    def texts(self) -> Iterator[str]:
        yield ",".join(columns(self._mode, bool(self._stacks), self._metrics)) + "\n"
        for rows in self._rows.batches():
            names = all_quoted([row_name(leaf) for leaf, _ in rows])
            others = all_quoted([row_name(golden) if golden else "" for _, golden in rows])
            cells = zip(names, others, self._measurements(rows), self._endings(rows))
            yield "".join([f"{name},{other or ABSENT},{middle},{_OPEN}{end}\n" for name, other, middle, end in cells])

    def _measurements(self, rows: list[Row]) -> list[str]:
        """Most pairs of tensors stand in several rows, near each other."""
        keys = [(self._identity(leaf), golden and self._identity(golden)) for leaf, golden in rows]
        firsts = dict(zip(reversed(keys), reversed(rows)))
        usual = usual_measurements(list(firsts.values())) if self._mode == "statistics" else [None] * len(firsts)
        cells = {key: text or self._measure(*row) for (key, row), text in zip(firsts.items(), usual)}
        return list(map(cells.__getitem__, keys))

    def _identity(self, leaf: Leaf) -> Hashable:
        """Equal for the rows of one run whose cells are."""
        tensor = leaf.tensor
        if tensor.origin:
            return tensor.origin if self._mode != "tensor" else (tensor.origin, bool(tensor.data_name))
        return id(leaf.plain or tensor)  # the reader shares equal ones

    def _measure(self, leaf: Leaf, golden: Leaf | None) -> str:
        custom = custom_cells(self._metrics, (self._target, leaf), (self._golden, golden))
        return measurements(self._mode, Value(leaf), Value(golden), self._ruler, custom)

    def _endings(self, rows: list[Row]) -> Sequence[str]:
        """The stack, in a record's first row, and the files."""
        none, calls = f",{ABSENT}" if self._stacks else "", [leaf.call for leaf, _ in rows]
        stacks = [
            none if call is last else self._stacks.get(id(call.stack), none)
            for call, last in zip(calls, [None, *calls])
        ]
        if self._mode != "tensor":
            return stacks
        return [f"{stack},{quoted(str(list(map(_file, row))))}" for stack, row in zip(stacks, rows)]


def _file(leaf: Leaf | None) -> str:
    return ABSENT if leaf is None else leaf.data_name or "-1"
