"""Pair the steps of two runs by what they hold. Their numbers only break ties. All of it is plain data."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from statistics import median
from typing import NamedTuple

_CLEARLY_NEARER = 3.0  # the typical weight is this many times as far from any other step's
_RESOLUTION = 1e-12  # stands in for a distance of 0 in a ratio


class StepContent(NamedTuple):
    """What a step begins with."""

    weights: Mapping[Hashable, Sequence[float]]
    """Those that are trained, by a key that both runs share: their statistics or their fingerprints."""
    batch: Hashable = None
    """Equal for equal data; None if it is not known."""


class RecordedSteps(NamedTuple):
    numbers: Sequence[int]
    """In ascending order."""
    content: Callable[[int], StepContent]
    """Gives that of a step by its number. It is asked only for the steps that are needed."""


class StepMatch(NamedTuple):
    """A step of the target beside a step of the golden run."""

    ours: int
    theirs: int
    distances: Mapping[Hashable, float]
    """The error of each weight that both hold."""
    has_same_batch: bool

    @property
    def shift(self) -> int:
        """What makes the target's number of a step out of the golden run's."""
        return self.ours - self.theirs

    @property
    def has_same_weights(self) -> bool:
        """Whether most weights are equal in every bit."""
        return bool(self.distances) and not median(self.distances.values())


def match_steps(ours: RecordedSteps, theirs: RecordedSteps) -> StepMatch | None:
    """The first steps that belong together, where one run begins in the middle of the other, as after a resume.

    None if nothing shows that, so that steps of equal number belong together.
    """

    def match(step: int, other: int) -> StepMatch:
        return _compared(step, other, ours.content(step), theirs.content(other))

    first, other_first = ours.numbers[0], theirs.numbers[0]
    pairs = [(first, step) for step in theirs.numbers] + [(step, other_first) for step in ours.numbers[1:]]
    shared = min(set(ours.numbers) & set(theirs.numbers), default=None)
    if shared is None:
        return _clearly_best([match(*pair) for pair in pairs])
    by_number = match(shared, shared)
    if not any(by_number.distances.values()):
        return by_number if _lead(by_number, match(first, other_first)) > 1 else None
    if all(_lead(by_number, match(*pair)) > _CLEARLY_NEARER for pair in _neighbours(shared, ours, theirs)):
        return None
    best = _clearly_best([match(step, other) for step, other in pairs if step != other])
    return best if best and _overrules(best, by_number) else None


def _overrules(match: StepMatch, by_number: StepMatch) -> bool:
    """A run that takes steps of twice the length passes near the other run's later weights, but with its own batch."""
    is_chance = by_number.has_same_batch and not (match.has_same_batch or match.has_same_weights)
    return _lead(match, by_number) > _CLEARLY_NEARER and not is_chance


def _compared(step: int, other: int, ours: StepContent, theirs: StepContent) -> StepMatch:
    shared = ours.weights.keys() & theirs.weights.keys()
    distances = {key: _error(ours.weights[key], theirs.weights[key]) for key in shared}
    return StepMatch(step, other, distances, ours.batch is not None and ours.batch == theirs.batch)


def _error(ours: Sequence[float], theirs: Sequence[float]) -> float:
    return math.dist(ours, theirs) / (max(math.hypot(*ours), math.hypot(*theirs)) or 1.0)


def _neighbours(step: int, ours: RecordedSteps, theirs: RecordedSteps) -> list[tuple[int, int]]:
    """The pairs in which one run is a recorded step further than the other."""
    own, other = ([number for number in run.numbers if number > step][:1] for run in (ours, theirs))
    return [(number, step) for number in own] + [(step, number) for number in other]


def _lead(match: StepMatch, rival: StepMatch) -> float:
    """How many times as far apart the typical weight is in `rival`. Weights that stay as they are have no say."""
    ratios = [
        (rival.distances[key] + _RESOLUTION) / (distance + _RESOLUTION)
        for key, distance in match.distances.items()
        if rival.distances.get(key, distance) != distance
    ]
    return median(ratios or [1.0])


def _clearly_best(matches: list[StepMatch]) -> StepMatch | None:
    """The weights decide. Where they leave several steps open, as they do for micro-batches, the batch does."""
    if not matches:
        return None
    nearest = matches[0]
    for match in matches:
        if _lead(match, nearest) > 1:
            nearest = match
    alike = [match for match in matches if _lead(nearest, match) <= _CLEARLY_NEARER]
    if len(alike) > 1:
        alike = [match for match in alike if match.has_same_batch]
    return alike[0] if len(alike) == 1 and alike[0].distances else None
