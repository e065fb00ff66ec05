"""The `Result` and `Err_message` of a row.

Whether a difference is a fault depends on the other ranks and steps, so such a row first gets a mark between two
`OPEN` characters, which `Settlement` replaces once the verdict is known.
"""

import json
from collections.abc import Sequence

from msprobe_core.compare.combine.diagnosis import Diagnosis
from msprobe_core.compare.graph.nodes import Observation
from msprobe_core.compare.verdict import Cause, Outcome
from msprobe_core.dump.records import Leaf
from msprobe_core.io.tables import quoted
from msprobe_core.report.beyond_rounding import beyond_rounding

OPEN = "\0"  # in no cell, since cells hold only printable text
PASS = "pass,[]"


def _result(word: str, message: str) -> str:
    return f"{word},{quoted(json.dumps([f'{word}: {message}'], ensure_ascii=False))}"


UNPAIRED = _result("warning", "not compared: it has no partner in the golden run")
RECOMPUTED = _result("warning", "not compared: a recomputation, whose first run is")
_NO_VALUES = _result("warning", "not compared: the dumps hold no values of it")
_OTHER_VALUE = _result("warning", "this argument differs, and is no cause")


class Results:
    """Judges the paired rows of one step of one rank."""

    def __init__(self, diagnosis: Diagnosis) -> None:
        self._diagnosis = diagnosis
        self._rounding, self._downstream = beyond_rounding(diagnosis)
        self._by_observation = {finding.value: number for number, (finding, _) in enumerate(diagnosis.findings)}
        self._by_record = {cause.record: number for number, (_, cause) in enumerate(diagnosis.findings)}
        self._shared: dict[Observation, str] = {}
        """The result of a pair of values that is no cause is the same in all its rows."""

    def of(self, leaf: Leaf, golden: Leaf) -> str:
        diagnosis = self._diagnosis
        if not (leaf.is_tensor and golden.is_tensor):
            if leaf.plain == golden.plain or leaf.call not in diagnosis.objections:
                return PASS
            number = self._by_record.get(leaf.call.name)
            return _OTHER_VALUE if number is None else f"{OPEN}{number}:{OPEN}"
        observed = diagnosis.observation(leaf)
        if observed is None or observed in self._by_observation:
            return self._of_tensors(leaf, golden, observed)
        return self._shared.get(observed) or self._shared.setdefault(observed, self._of_tensors(leaf, golden, observed))

    def _of_tensors(self, leaf: Leaf, golden: Leaf, observed: Observation | None) -> str:
        diagnosis = self._diagnosis
        difference = diagnosis.ruler.measure(leaf, golden) if observed is None else observed.difference
        if observed in self._by_observation and observed is not None:
            number = self._by_observation[observed]
            made_here = leaf.section == "output" and leaf.call.module == diagnosis.findings[number][1].module
            if made_here or leaf is observed.target:
                return f"{OPEN}{number}:{difference.error:.1e}{OPEN}"
        if difference.relation == "unknown" and leaf.size:
            return _NO_VALUES
        if difference.error > self._rounding and (
            observed is None or observed in self._downstream or observed.is_suspect
        ):
            return f"{OPEN}:{difference.error:.1e}{OPEN}"
        return PASS


class Settlement:
    """`suspects` are the causes that one step of one rank found by itself; `causes` are those of the verdict."""

    def __init__(self, suspects: Sequence[Cause], causes: Sequence[Cause], outcome: Outcome) -> None:
        upheld = {(cause.record, cause.phase, cause.row): cause.message for cause in causes}
        self._messages = [upheld.get((cause.record, cause.phase, cause.row)) for cause in suspects]
        self._outcome = outcome

    def of(self, mark: str) -> str:
        number, _, error = mark.partition(":")
        if number and (message := self._messages[int(number)]):
            return _result("error", message)
        if not error:
            return _OTHER_VALUE
        if self._outcome in ("identical", "close"):
            return PASS
        after = ", downstream of a cause" * (self._outcome == "diverged")
        return _result("warning", f"differs by {error} of its norm{after}")
