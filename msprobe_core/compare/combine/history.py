"""Judge each step of a rank against the steps just before it. Rounding grows smoothly, and a fault is a jump."""

import math
from collections import defaultdict, deque
from collections.abc import Hashable, Iterable, Mapping
from functools import partial
from typing import Generic, TypeVar

from msprobe_core.account import Doubt
from msprobe_core.compare.blame.deviations import Deviation, gathered, wrong_deviations
from msprobe_core.compare.blame.movements import noise_bound
from msprobe_core.compare.blame.updates import moves_between, updates_of
from msprobe_core.compare.blame.weights import ComparedWeight, WeightKey
from msprobe_core.compare.combine.findings import Candidate, Findings
from msprobe_core.compare.combine.outcomes import BEYOND_BOUND
from msprobe_core.compare.combine.step_errors import StepErrors
from msprobe_core.compare.predict import update_constants as u
from msprobe_core.compare.predict.rounding import jump_bound
from msprobe_core.compare.rules.explain import explain_update
from msprobe_core.compare.rules.update import UpdateCase
from msprobe_core.compare.verdict import Cause

Key = TypeVar("Key", bound=Hashable)
_FROM_A_CHECKPOINT = "start both runs from one checkpoint of about that step"
DRIFTED_APART = "drifted_apart"
_DRIFT_NOTE = f"rounding has grown smoothly over the steps, and could hide a small fault: {_FROM_A_CHECKPOINT}"
_EITHER = "which a fault can do, and so can rounding over that many steps"


class Series(Generic[Key]):
    """The errors of some quantities in the recent steps."""

    def __init__(self) -> None:
        self.recent: dict[Key, deque[float]] = defaultdict(partial(deque, maxlen=u.RECENT_STEPS))

    def add(self, errors: Iterable[tuple[Key, float]]) -> None:
        for key, error in errors:
            self.recent[key].append(error)

    def usual(self, key: Key) -> float:
        """Infinite while too few steps are known."""
        errors = self.recent.get(key, ())
        return max(errors) if len(errors) >= u.ENOUGH_STEPS else math.inf


class History:
    """Of one rank. Its steps are given in order, until one of them has a cause."""

    def __init__(self, exact: bool) -> None:
        self._exact = exact
        self._last: Findings | None = None
        self._forget()

    def _forget(self) -> None:
        self._updates, self._between, self._gradients = Series[WeightKey](), Series[WeightKey](), Series[WeightKey]()
        self._states = Series[WeightKey]()
        self._boundaries, self._factors, self._outputs = Series[str](), Series[str](), Series[str]()

    def causes_before(self, now: Findings) -> list[Cause]:
        """Those that lie after the last step that was compared, and before this one."""
        last = self._last
        if last is None:
            return _before_first_step(now)
        steps_apart = now.part.step - last.part.step
        if steps_apart > 1:
            self._forget()
        moves = moves_between(last.weights, now.weights, steps_apart, self._between.recent, self._exact)
        self._between.add(_errors_of(moves))
        if steps_apart > 1:
            return _in_gap(wrong_deviations(moves), last, now)
        return _explained(wrong_deviations(moves), last)

    def review(self, now: Findings) -> None:
        """Change the step's candidates and doubts by what the steps before it show, and remember its errors."""
        moves = updates_of(now.updated, self._updates.recent, self._exact)
        if self._last is not None and now.errors is not None:
            now.candidates = [found for found in now.candidates if not self._is_usual(found, now.errors)]
            self._review_update(now, moves)
            self._review_results(now, now.errors, self._last)
        self._updates.add(_errors_of(moves))
        self._states.add((move.weight.key, _state_stretch(move)) for move in moves)
        self._gradients.add((key, weight.gradient_error) for key, weight in now.weights.items())
        if now.errors is not None and now.errors.boundaries:
            self._boundaries.add((row, value.error) for row, value in now.errors.boundaries.items())
            self._factors.add((row, value.factor) for row, value in now.errors.boundaries.items())
            self._outputs.add([("outputs", now.part.largest_error)])
        if now.weights:
            self._last = now

    def _is_usual(self, candidate: Candidate, errors: StepErrors) -> bool:
        """Whether it is barely beyond its bound, in a module that has had about as much error in the last steps."""
        if not candidate.is_marginal:
            return False
        cause, rows = candidate.cause, errors.boundaries.items()
        near = (row for row, value in rows if (value.module, value.phase) == (cause.module, cause.phase))
        usual = max((max(self._boundaries.recent.get(row) or [0.0]) for row in near), default=0.0)
        return cause.output_error <= u.MARGINAL_JUMP * usual

    def _review_update(self, now: Findings, moves: list[Deviation]) -> None:
        """The step alone could judge the weights' movements only by their gradients."""
        known = {candidate.cause.module: candidate for candidate in now.candidates if candidate.is_movement}
        now.candidates = [candidate for candidate in now.candidates if not candidate.is_movement]
        if not now.departs:
            causes = _explained(wrong_deviations(moves) or self._state_jumps(moves), now)
            now.candidates += [known.get(cause.module) or Candidate(cause, False, 1.0) for cause in causes]

    def _state_jumps(self, moves: list[Deviation]) -> list[Deviation]:
        """The weights for which an optimizer's state has a wholly different size than it had a step before."""
        found = []
        for move in moves:
            key = move.weight.key
            bound = max(
                u.LARGEST_STRETCH, u.JUMP * self._states.usual(key), u.STRETCH_GAIN * self._gradients.usual(key)
            )
            if _state_stretch(move) > bound:
                found.append(move._replace(stage="state"))
        return gathered(found, len(moves))

    def _review_results(self, now: Findings, errors: StepErrors, last: Findings) -> None:
        """Drifted weights widen the bound of the results. Their errors in the last steps tell better what is usual."""
        usual = self._outputs.usual("outputs")
        in_forward = any(found.cause.phase == "forward" and not found.drifted for found in now.candidates)
        if in_forward or usual == math.inf or not errors.boundaries:
            return
        from_update = u.DRIFT_GAIN * _moved_apart(last.weights, now.weights)
        has_jumped = now.part.largest_error > max(u.JUMP * usual + from_update, errors.output_bound)
        if jump := self._first_jump(errors, from_update if has_jumped else math.inf):
            jump.cause.step, jump.cause.rank = now.part.step, now.part.rank
            now.candidates = [jump, *(found for found in now.candidates if found.certain)]  # the others follow from it
        elif has_jumped:
            message = (
                f"the error of the outputs or the loss jumps to {now.part.largest_error:.1e}, with no module to blame"
            )
            now.doubts.append(Doubt(BEYOND_BOUND, message, _FROM_A_CHECKPOINT))
        elif errors.largest_drift and not (now.departs or self._gradient_jumps(now)):
            _excuse_by_drift(now, errors)

    def _first_jump(self, errors: StepErrors, from_update: float) -> Candidate | None:
        """In a forward value's error, beyond `from_update`. Or in its norm, which drift moves far less."""
        for place, (row, value) in enumerate(errors.boundaries.items()):
            usual, usual_factor, progress = (
                self._boundaries.usual(row),
                self._factors.usual(row),
                place / len(errors.boundaries),
            )
            if value.phase == "forward" and value.error > u.JUMP * usual + from_update + errors.rounding:
                return Candidate(value.cause(row, "the error", value.error, usual), False, progress)
            least = max(u.JUMP * usual_factor, u.STRETCH_SHARE * value.error, u.LEAST_FACTOR, errors.rounding)
            if value.factor > least and errors.output_bound < math.inf:
                return Candidate(
                    value.cause(row, "the difference of the norms", value.factor, usual_factor), False, progress
                )
        return None

    def _gradient_jumps(self, now: Findings) -> bool:
        return any(weight.gradient_error > u.JUMP * self._gradients.usual(key) for key, weight in now.weights.items())


def _errors_of(moves: Iterable[Deviation]) -> Iterable[tuple[WeightKey, float]]:
    return ((move.weight.key, move.error) for move in moves if move.length and move.is_measured)


def _state_stretch(move: Deviation) -> float:
    step = move.weight.step
    return step.state.stretch if step and step.state else 0.0


def _moved_apart(earlier: Mapping[WeightKey, ComparedWeight], later: Mapping[WeightKey, ComparedWeight]) -> float:
    """The largest error that the last step has added to a matrix."""
    pairs = ((weight.before, later[key].before) for key, weight in earlier.items() if key in later and weight.is_matrix)
    errors = (
        math.dist(*end.since(start)) / (math.hypot(*end.ours) or 1.0) for start, end in pairs if start.has_same_layout
    )
    return max(errors, default=0.0)


def _excuse_by_drift(now: Findings, errors: StepErrors) -> None:
    """For a step whose weights have drifted, and whose errors have grown smoothly."""
    error = now.part.largest_error
    if error > u.PARTED:
        message = f"rounding has grown until the outputs differ by {error:.1e}; the steps before this one are clean"
        now.doubts.insert(0, Doubt(DRIFTED_APART, message, _FROM_A_CHECKPOINT))
    if error > u.PARTED or error <= u.DRIFT_GAIN * errors.largest_drift:
        now.doubts = [doubt for doubt in now.doubts if doubt.reason != BEYOND_BOUND]
        if error > errors.output_bound:
            now.notes.append(_DRIFT_NOTE)


def _before_first_step(now: Findings) -> list[Cause]:
    """Most weights may differ already, where the first step that is compared is not the first of training."""
    errors = now.errors
    if errors is None or errors.typical_drift <= errors.usual_drift:
        return []
    drift, step = errors.typical_drift, now.part.step
    if drift <= min(jump_bound(errors.rounding * step, 0, 0.0), u.LARGEST_DRIFT):
        message = f"the weights differ by {drift:.1e} before the first step that was compared, {_EITHER}"
        now.doubts.append(Doubt("unrecorded_steps", message, f"record earlier steps, or {_FROM_A_CHECKPOINT}"))
        return []
    differing = [
        Deviation(weight, "between", weight.before.difference.error, errors.usual_drift, 1.0)
        for weight in now.weights.values()
        if weight.before.has_same_layout and weight.before.difference.error > errors.usual_drift
    ]
    return _explained(gathered(differing), now, (None, step))


def _in_gap(deviations: list[Deviation], last: Findings, now: Findings) -> list[Cause]:
    """In any step that was not compared, a ReLU may have fallen the other way: a gradient error of √e in place of e."""
    gap = last.part.step, now.part.step
    noise = max((weight.gradient_error for weight in last.weights.values() if weight.is_matrix), default=0.0)
    possible = min(noise_bound(math.sqrt(noise) * (gap[1] - gap[0])), u.LARGEST_DRIFT)
    if deviations and all(deviation.error <= possible for deviation in deviations):
        message = f"the weights move apart between steps {gap[0]} and {gap[1]}, {_EITHER}"
        now.doubts.append(Doubt("unrecorded_steps", message, f"record steps {gap[0]}-{gap[1]}"))
        return []
    return _explained(deviations, now, gap)


def _explained(
    deviations: list[Deviation], findings: Findings, gap: tuple[int | None, int] | None = None
) -> list[Cause]:
    """As causes in the step of `findings`."""
    cases = (UpdateCase(deviation, findings.update_hints, gap=gap) for deviation in deviations)
    causes = [explain_update(case, findings.doubts) for case in cases]
    for cause in causes:
        cause.step, cause.rank = findings.part.step, findings.part.rank
    return causes
