"""compare_result.csv: a row for each value of the target run, in the peer's columns."""

import csv
import math
from array import array
from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path

from msprobe_core.compare.combine.diagnosis import Diagnosis
from msprobe_core.compare.pair.mapping.row_names import leaves_by_row, row_name
from msprobe_core.dump.records import Call, Leaf, walk
from msprobe_core.io.tables import quoted
from msprobe_core.report.tables.columns import ABSENT, Value, columns, measurements, mode_of, usual_measurements
from msprobe_core.report.tables.custom_columns import Metrics, custom_cells
from msprobe_core.report.tables.results import OPEN, PASS, RECOMPUTED, UNPAIRED, Results, Settlement

Outline = list[tuple[str, list[str]]]
"""Each record's name, and the section of each of its rows."""

_BLOCK = 1 << 22  # bytes of a draft in memory at a time
_LONGEST_CELL = 1 << 30  # a name or a stack may have any length


def write_draft(path: Path, diagnosis: Diagnosis, mapped: Mapping[str, str | None], metrics: Metrics) -> None:
    """Write the table with open results. `mapped` may pair rows of calls that are not partners."""
    with path.open("w", encoding="utf-8", newline="", buffering=1 << 20) as file:
        file.writelines(_Table(diagnosis, mapped, metrics).lines())


def settle(draft: Path, path: Path, settlement: Settlement) -> None:
    decided = cache(lambda mark: settlement.of(mark.decode()).encode())
    with draft.open("rb") as source, path.open("wb") as file:
        while block := source.read(_BLOCK) + source.readline():
            pieces = block.split(OPEN.encode())
            pieces[1::2] = map(decided, pieces[1::2])
            file.write(b"".join(pieces))


def read_rows(path: Path) -> Iterator[list[str]]:
    """The header, then the rows, of a table that `settle` wrote."""
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))
    with path.open(encoding="utf-8", newline="") as file:
        yield from csv.reader(file)


def outline(diagnosis: Diagnosis) -> Outline:
    return [
        (call.name, [slot.section if isinstance(slot, Leaf) else slot.partition(".")[0] for slot in _slots(call)])
        for call in diagnosis.target.calls
    ]


def errors(diagnosis: Diagnosis) -> Sequence[float]:
    """The error of each row; NaN where none was measured."""
    at, slots = diagnosis.graph.at, (slot for call in diagnosis.target.calls for slot in _slots(call))
    values = (None if isinstance(slot, str) else at.get(slot) for slot in slots)
    return array(
        "f", [value.error if value and value.difference.relation != "unknown" else math.nan for value in values]
    )


class _Table:
    def __init__(self, diagnosis: Diagnosis, mapped: Mapping[str, str | None], metrics: Metrics) -> None:
        self._diagnosis = diagnosis
        self._mode = mode_of(diagnosis.target, diagnosis.golden)
        self._metrics = metrics if self._mode == "tensor" else {}
        self._results = Results(diagnosis)
        theirs = leaves_by_row(diagnosis.pairing.golden) if mapped else {}
        self._mapped = {row: theirs[other] for row, other in mapped.items() if other}
        self._measured: dict[Hashable, str] = {}
        self._stacks: dict[int, str] = {}

    def lines(self) -> Iterator[str]:
        calls, pairing = self._diagnosis.target.calls, self._diagnosis.pairing
        with_stacks, with_files = any(call.stack for call in calls), self._mode == "tensor"
        no_stack = f",{ABSENT}" * with_stacks
        yield ",".join(columns(self._mode, with_stacks, self._metrics)) + "\n"
        for call in calls:
            other = pairing.partner.get(call)
            partners = {} if other is None else dict(pairing.leaves(call))
            stack = self._stack(call.stack) if call.stack else no_stack
            for slot in _slots(call):
                if isinstance(slot, str):
                    cells, files = self._null(call, other, slot)
                else:
                    golden = partners.get(slot) or (self._mapped.get(slot.row) if self._mapped else None)
                    cells = self._row(slot, golden)
                    files = [_file(slot), _file(golden)] if with_files else []
                yield f"{cells}{stack},{quoted(str(files))}\n" if with_files else f"{cells}{stack}\n"
                stack = no_stack

    def _row(self, leaf: Leaf, golden: Leaf | None) -> str:
        key = (self._identity(leaf), golden and self._identity(golden))
        measured = self._measured.get(key)
        if measured is None:
            if golden is not None and self._mode == "statistics":
                measured = usual_measurements(leaf.tensor, golden.tensor)
            measured = measured or self._measure(Value(leaf), Value(golden))
            self._measured[key] = measured
        name = row_name(leaf)
        cell = quoted(name)
        if golden is None:
            result = RECOMPUTED if leaf.call in self._diagnosis.pairing.target.repeats else UNPAIRED
            return f"{cell},{ABSENT},{measured},{result}"
        other = row_name(golden)
        return f"{cell},{cell if other == name else quoted(other)},{measured},{self._results.of(leaf, golden)}"

    def _measure(self, ours: Value, theirs: Value) -> str:
        sides = (self._diagnosis.target, ours.leaf), (self._diagnosis.golden, theirs.leaf)
        return measurements(self._mode, ours, theirs, self._diagnosis.ruler, custom_cells(self._metrics, *sides))

    def _identity(self, leaf: Leaf) -> Hashable:
        """Equal for the rows of one run whose cells are. Most tensors stand in several rows."""
        tensor = leaf.tensor
        if tensor.origin:
            return tensor.origin if self._mode != "tensor" else (tensor.origin, bool(tensor.data_name))
        return id(leaf.plain or tensor)  # the reader shares equal ones

    def _null(self, call: Call, other: Call | None, path: str) -> tuple[str, list[str]]:
        is_paired = other is not None and path in _slots(other)
        measured = self._measure(Value(None, True), Value(None, is_paired))
        name = quoted(f"{call.name}.{path}".rstrip("."))
        if other is None or not is_paired:
            return f"{name},{ABSENT},{measured},{UNPAIRED}", ["-1", ABSENT]
        return f"{name},{quoted(f'{other.name}.{path}'.rstrip('.'))},{measured},{PASS}", ["-1", "-1"]

    def _stack(self, frames: Sequence[str]) -> str:
        if id(frames) not in self._stacks:
            self._stacks[id(frames)] = f",{quoted(str(frames))}"
        return self._stacks[id(frames)]


def _file(leaf: Leaf | None) -> str:
    return ABSENT if leaf is None else leaf.data_name or "-1"


def _slots(call: Call) -> Sequence[Leaf | str]:
    """A record's leaves, and among them the path of each argument or result that is null."""
    if not call.has_nulls or call.kind == "parameters_grad":
        return call.leaves
    slots: list[Leaf | str] = []
    taken = passed = 0
    for section, root, node in call.parts():
        for path, item in walk(node, "input" if section == "kwargs" else root):
            passed += item is not None
            if section in ("input", "kwargs", "output"):
                slots += [path] if item is None else call.leaves[taken:passed]
                taken = taken if item is None else passed
    return [*slots, *call.leaves[taken:]]
