"""The `Result` and `Err_message` of a row.

Whether a difference is a fault depends on the other ranks and steps, so such a row gets an open mark. It is written as
if the step's own causes were upheld, and `Settlement` decides it once the verdict is known.
"""

import json
import math
from array import array
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from msprobe_core.account import Outcome, is_clear
from msprobe_core.compare.pair.estimate import Difference
from msprobe_core.compare.verdict import Cause
from msprobe_core.dump.records import Leaf
from msprobe_core.io.tables import quoted
from msprobe_core.report.beyond_rounding import ObservedColumns
from msprobe_core.report.tables.rows import Row, is_null

_PASS = "pass,[]"
_OPEN = "?"  # begins a mark, before the number of a cause, a colon and the error
_BY_ROW = -1  # in place of a mark's number, where the rows of one observation may differ


def _result(word: str, message: str) -> str:
    return f"{word},{quoted(json.dumps([f'{word}: {message}'], ensure_ascii=False))}"


_UNPAIRED = _result("warning", "not compared: it has no partner in the golden run")
_RECOMPUTED = _result("warning", "not compared: a recomputation, whose first run is")
_NO_VALUES = _result("warning", "not compared: the dumps hold no values of it")
_OTHER_VALUE = _result("warning", "this argument differs, and is no cause")


class Marks(NamedTuple):
    """The rows of one step of one rank, in a few bytes each."""

    distinct: Sequence[str] = ()
    """Results and open marks."""
    written: Sequence[str] = ()
    """The cells that the draft has for each of them."""
    at: Sequence[int] = ()
    """Which of them each row has."""
    errors: Sequence[float] = ()
    """NaN where none was measured."""


class RowMarker:
    """Is given all rows in their order, and keeps their `marks`."""

    def __init__(self, observed: ObservedColumns) -> None:
        self._observed, self._diagnosis = observed, observed.diagnosis
        values, findings = observed.diagnosis.observations, observed.diagnosis.findings
        self._causes = {place: number for number, place in enumerate(observed.finding_places)}
        self._by_record = {cause.record: number for number, (_, cause) in enumerate(findings)}
        suspects = [cause for _, cause in findings]
        self._assumed = Settlement(suspects, suspects, "diverged")
        self._places = iter(observed.listed_places)
        """Of the observations of the tensors that are still to come."""
        self._numbers: dict[str, int] = {}
        self._written: list[str] = []
        self._at, self._errors = array("I"), array("f")
        # A pair of values that is no cause has one result in all its rows. Place -1 is for rows without an observation.
        are_unknown = [value.difference.relation == "unknown" for value in values]
        self._error_by_place = np.append(np.where(are_unknown, math.nan, observed.errors), math.nan)
        self._mark_by_place = np.full(len(values) + 1, self._number(_PASS))
        notable = np.flatnonzero((observed.errors > observed.rounding) | np.array(are_unknown, bool))
        self._mark_by_place[notable] = [self._number(self._of_no_cause(place)) for place in notable.tolist()]
        self._mark_by_place[[-1, *self._causes]] = _BY_ROW

    @property
    def marks(self) -> Marks:
        return Marks(list(self._numbers), self._written, self._at, self._errors)

    def results(self, rows: Sequence[Row]) -> list[str]:
        """The two cells of each row."""
        places = [next(self._places) if leaf.is_tensor else -1 for leaf, _ in rows]
        index = np.array(places, np.intp)
        numbers = [
            number if golden and number != _BY_ROW else self._number(self._of_row(leaf, golden, place))
            for (leaf, golden), place, number in zip(rows, places, self._mark_by_place[index].tolist())
        ]
        self._at.fromlist(numbers)
        self._errors.frombytes(self._error_by_place[index].astype(np.float32).tobytes())
        return list(map(self._written.__getitem__, numbers))

    def _number(self, mark: str) -> int:
        if mark not in self._numbers:
            self._numbers[mark] = len(self._written)
            self._written.append(self._assumed.of(mark))
        return self._numbers[mark]

    def _of_row(self, leaf: Leaf, golden: Leaf | None, place: int) -> str:
        diagnosis = self._diagnosis
        if golden is None:
            return _RECOMPUTED if leaf.call in diagnosis.pairing.target.repeats and not is_null(leaf) else _UNPAIRED
        if not (leaf.is_tensor and golden.is_tensor):
            if leaf.call not in diagnosis.objections or leaf.plain == golden.plain:
                return _PASS
            number = self._by_record.get(leaf.call.name)
            return _OTHER_VALUE if number is None else f"{_OPEN}{number}:"
        if place == -1:
            return self._by_size(leaf, diagnosis.ruler.measure(leaf, golden), True)
        value, number = diagnosis.observations[place], self._causes[place]
        made_here = leaf.section == "output" and leaf.call.module == diagnosis.findings[number][1].module
        # A value that was first seen in an extra frame has no row there.
        if made_here or leaf is value.target or diagnosis.target.is_extra(value.leaf.call):
            return f"{_OPEN}{number}:{value.error:.1e}"
        return self._of_no_cause(place)

    def _of_no_cause(self, place: int) -> str:
        value = self._diagnosis.observations[place]
        return self._by_size(value.leaf, value.difference, self._observed.are_downstream[place] or value.is_suspect)

    def _by_size(self, leaf: Leaf, difference: Difference, is_unexplained: bool) -> str:
        if difference.relation == "unknown" and leaf.size:
            return _NO_VALUES
        if is_unexplained and difference.error > self._observed.rounding:
            return f"{_OPEN}:{difference.error:.1e}"
        return _PASS


class Settlement:
    """`suspects` are the causes that one step of one rank found by itself; `causes` are those of the verdict."""

    def __init__(self, suspects: Sequence[Cause], causes: Sequence[Cause], outcome: Outcome) -> None:
        upheld = {(cause.record, cause.phase, cause.row): cause.message for cause in causes}
        self._messages = [upheld.get((cause.record, cause.phase, cause.row)) for cause in suspects]
        self._outcome = outcome

    def of(self, mark: str) -> str:
        if not mark.startswith(_OPEN):
            return mark
        number, _, error = mark[1:].partition(":")
        if number and (message := self._messages[int(number)]):
            return _result("error", message)
        if not error:
            return _OTHER_VALUE
        if is_clear(self._outcome):
            return _PASS
        after = ", downstream of a cause" if self._outcome == "diverged" else ""
        return _result("warning", f"differs by {error} of its norm{after}")
