"""The search for a jump where two runs have only a monitor's statistics."""

from typing import Any, NamedTuple

import numpy as np

from msprobe_core.account import Doubt
from msprobe_core.compare.traces.course import Course
from msprobe_core.compare.traces.recent import WINDOW, RecentValues, share
from msprobe_core.compare.verdict import Cause, TracedSteps, Verdict
from msprobe_core.numerics.dtypes import Array

_JUMP = 10.0
_FLOOR = 0.03
"""The files do not tell what a run computed in, so this is wide enough for bfloat16 and for a ReLU that flips."""
_FIRST_FLOOR = 0.2
"""In the first steps, which have too few before them."""
_PARTED = 0.05
"""Beyond this usual error, a factor of two is no jump. A statistic differs far less than its tensor."""
_SMALL = 0.1
"""Of the usual size in its table: a tensor that is smaller may be nothing but rounding."""


class Statistic(NamedTuple):
    table: str
    name: str
    op: str
    phase: Any
    call: int

    @property
    def label(self) -> str:
        return f"{self.name} in {self.table}"


class StatisticsWalk:
    def __init__(self, statistics: list[Statistic], rank: int, first: int, last: int) -> None:
        """`statistics` are in the order of a step."""
        self.steps = TracedSteps(first=first, last=last, clean_until=last, first_difference=None)
        labels = {label: row for row, label in enumerate(dict.fromkeys(held.label for held in statistics))}
        drawn = min(statistics, key=lambda held: (held.op != "norm", held.table != "grad_reduced"))
        title = f"The {drawn.op} in {drawn.table}, over all its rows"
        self.course = Course(first, last, list(labels), title, "The error of each row's statistics")
        self._statistics, self._rank = statistics, rank
        self._labels = np.array([labels[held.label] for held in statistics])
        self._is_drawn = np.array([(held.table, held.op) == (drawn.table, drawn.op) for held in statistics])
        self._tables = np.unique([held.table for held in statistics], return_inverse=True)[1]
        self._errors, self._scales = RecentValues(len(statistics)), RecentValues(len(statistics))
        self._usual = RecentValues()
        self._found: Cause | Doubt | None = None

    def compare(self, step: int, rows: Array, values: Array, scales: Array) -> None:
        """`values` has the target's and the golden ones of these rows of the statistics."""
        with np.errstate(all="ignore"):
            self.course.add_point(step, *np.linalg.norm(values[:, self._is_drawn[rows]], axis=1))
            self._scales.add(scales, rows)
            scales = np.maximum(scales, self._scales.mean()[rows])
            for table in np.unique(self._tables[rows]):
                inside = self._tables[rows] == table
                scales[inside] = np.fmax(scales[inside], _SMALL * np.median(scales[inside]))
            errors = share(np.abs(values[0] - values[1]), scales)
        self.course.add_errors(step, self._labels[rows], errors)
        if self.steps.first_difference is None and errors.any():
            self.steps.first_difference = step
        if self._found is None:
            self._found = self._judge(step, rows, values, errors)
            if self._found is not None:
                self.steps.clean_until = step - 1
        self._errors.add(errors, rows)
        self._usual.add(float(np.quantile(errors, 0.75)))

    def add_to(self, verdict: Verdict) -> None:
        if isinstance(self._found, Cause):
            verdict.causes.append(self._found)
        elif self._found is not None:
            verdict.doubts.append(self._found)

    def _judge(self, step: int, rows: Array, values: Array, errors: Array) -> Cause | Doubt | None:
        recent = np.maximum(self._errors.largest()[rows], self._usual.largest())
        is_young = self._usual.count == 0 or (self._usual.count < WINDOW // 4 and recent.any())
        is_finite = np.isfinite(values)
        jumped = (errors > _JUMP * recent + (_FIRST_FLOOR if is_young else _FLOOR)) | (is_finite[0] != is_finite[1])
        if not jumped.any():
            if not is_finite.all():
                return Doubt("nonfinite", f"both runs have NaN or Inf at step {step}", "look at each run on its own")
            if self._usual.mean() > _PARTED:
                message = f"by step {step} the runs have drifted so far apart that a fault would not show"
                return Doubt("parted_by_rounding", message, "start both from one checkpoint before that step")
            return None
        first = self._statistics[rows[jumped.argmax()]]
        in_table = jumped & (self._tables[rows] == self._tables[rows[jumped.argmax()]])
        # Activations are listed as they are computed. Among the others, the largest error is nearest to the fault.
        place = (
            jumped.argmax() if first.table == "actv" else np.where(in_table, np.nan_to_num(errors, nan=2), 0).argmax()
        )
        named, (ours, theirs) = self._statistics[rows[place]], values[:, place]
        return Cause(
            step=step,
            rank=self._rank,
            phase=named.phase,
            module=named.name.rpartition(".")[0],
            record="",
            golden_record=None,
            source="",
            input_error=0.0,
            output_error=float(errors[place]),
            message=f"the {named.op} of {named.label} is {ours:.4g} here and {theirs:.4g} in the golden run",
            rule="statistic",
        )
