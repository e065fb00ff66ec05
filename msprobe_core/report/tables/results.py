"""The `Result` and `Err_message` of a row.

Whether a difference is a fault depends on the other ranks and steps, so such a row first gets an open mark, which
`Settlement` decides once the verdict is known.
"""

import json
import math
from array import array
from collections.abc import Sequence
from typing import NamedTuple

from msprobe_core.account import Outcome, is_clear
from msprobe_core.compare.combine.diagnosis import Diagnosis
from msprobe_core.compare.graph.nodes import Observation
from msprobe_core.compare.pair.estimate import Difference
from msprobe_core.compare.verdict import Cause
from msprobe_core.dump.records import Leaf
from msprobe_core.io.tables import quoted
from msprobe_core.report.beyond_rounding import beyond_rounding
from msprobe_core.report.tables.rows import TableRows, is_null

_PASS = "pass,[]"
_OPEN = "?"  # begins a mark, before the number of a cause, a colon and the error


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
    at: Sequence[int] = ()
    """Which of them each row has."""
    errors: Sequence[float] = ()
    """NaN where none was measured."""


def mark_rows(diagnosis: Diagnosis, rows: TableRows) -> Marks:
    judge, observation = _Judge(diagnosis), diagnosis.graph.at.get
    distinct: dict[str, int] = {}
    at, errors = array("I"), array("f")
    for batch in rows.batches():
        values = [observation(leaf) for leaf, _ in batch]
        # The result of a pair of values that is no cause is the same in all its rows.
        shared = {value: judge.of_no_cause(value) for value in set(values) if value and value not in judge.causes}
        marks = [
            shared[value] if golden and value in shared else judge.of(leaf, golden, value)
            for (leaf, golden), value in zip(batch, values)
        ]
        at.extend([distinct.setdefault(mark, len(distinct)) for mark in marks])
        errors.extend(
            [value.error if value and value.difference.relation != "unknown" else math.nan for value in values]
        )
    return Marks(list(distinct), at, errors)


class _Judge:
    def __init__(self, diagnosis: Diagnosis) -> None:
        self._diagnosis = diagnosis
        self._rounding, self._downstream = beyond_rounding(diagnosis)
        self.causes = {finding.value: number for number, (finding, _) in enumerate(diagnosis.findings)}
        self._by_record = {cause.record: number for number, (_, cause) in enumerate(diagnosis.findings)}

    def of(self, leaf: Leaf, golden: Leaf | None, observed: Observation | None) -> str:
        diagnosis = self._diagnosis
        if golden is None:
            return _RECOMPUTED if leaf.call in diagnosis.pairing.target.repeats and not is_null(leaf) else _UNPAIRED
        if not (leaf.is_tensor and golden.is_tensor):
            if leaf.call not in diagnosis.objections or leaf.plain == golden.plain:
                return _PASS
            number = self._by_record.get(leaf.call.name)
            return _OTHER_VALUE if number is None else f"{_OPEN}{number}:"
        if observed is None:
            return self._by_size(leaf, diagnosis.ruler.measure(leaf, golden), True)
        number = self.causes[observed]
        made_here = leaf.section == "output" and leaf.call.module == diagnosis.findings[number][1].module
        # A value that was first seen in an extra frame has no row there.
        is_first = leaf is observed.target or diagnosis.target.is_extra(observed.leaf.call)
        return f"{_OPEN}{number}:{observed.error:.1e}" if made_here or is_first else self.of_no_cause(observed)

    def of_no_cause(self, observed: Observation) -> str:
        return self._by_size(observed.leaf, observed.difference, observed in self._downstream or observed.is_suspect)

    def _by_size(self, leaf: Leaf, difference: Difference, is_unexplained: bool) -> str:
        if difference.relation == "unknown" and leaf.size:
            return _NO_VALUES
        return f"{_OPEN}:{difference.error:.1e}" if is_unexplained and difference.error > self._rounding else _PASS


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
