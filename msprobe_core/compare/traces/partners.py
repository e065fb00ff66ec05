"""Which step of one trace is which of the other, and which weight. Both go by what they hold; names break ties."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from msprobe_core.compare.traces.recent import RecentValues, share
from msprobe_core.dump.trace import FIRST_STATE, GRADIENT, READING, WEIGHT, StepOfTrace, TracedInput, TraceReader
from msprobe_core.numerics.dtypes import Array

_AS_NEAR = 2.0  # weights in another precision are about equally far from several steps
_UNRELATED = 0.5


def golden_offset(target: TraceReader, golden: TraceReader, roundoff: float) -> int:
    """What to add to a step of the target for the golden one. Either run may have resumed from the other."""
    ours, theirs = (trace.read(next(iter(trace.places))) for trace in (target, golden))
    if ours.held == theirs.held:
        return theirs.number - ours.number
    found = []
    for first, other, sign in ((ours, golden, 1), (theirs, target, -1)):
        for step in map(other.read, other.places):
            if step.header.weights:
                apart = np.nan_to_num(np.linalg.norm(step.signature - first.signature), nan=np.inf)
                has_same_batch = bool(step.held.batch) and batch_error(first.held.batch, step.held.batch) <= roundoff
                found.append((float(apart), has_same_batch, sign * (step.number - first.number)))
    if not (found and ours.header.weights and theirs.header.weights):
        return 0
    limit = _AS_NEAR * min(found)[0]
    near = [
        (not has_same_batch, offset != 0, apart, offset) for apart, has_same_batch, offset in found if apart <= limit
    ]
    has_other_batch, _, _, offset = min(near)
    # Runs that have nothing in common are equally far apart in all steps.
    return 0 if has_other_batch and 0 in (place[-1] for place in near) else offset


def batch_error(target: list[TracedInput], golden: list[TracedInput]) -> float:
    """The largest error among the inputs, in any order: 1 for other integers, and NaN for other shapes."""
    if Counter(held.shape for held in target) != Counter(held.shape for held in golden):
        return float("nan")
    left, largest = list(golden), 0.0
    for held in target:
        error, place = min((_input_error(held, other), n) for n, other in enumerate(left) if other.shape == held.shape)
        largest = max(largest, error)
        del left[place]
    return largest


def _input_error(target: TracedInput, golden: TracedInput) -> float:
    if not (target.reading and golden.reading):
        return float(target.checksum != golden.checksum)
    ours, theirs = (np.frombuffer(held.reading, "<f8") for held in (target, golden))
    if not (ours[:-1].any() and theirs[:-1].any()):  # the projections of what may be token ids are left out
        return float(share(abs(ours[-1] - theirs[-1]), max(ours[-1], theirs[-1])))
    return float(share(distance(ours, theirs), max(ours[-1], theirs[-1])))


def distance(target: Array, golden: Array) -> Array:
    """An estimate of ‖a - b‖ for each pair of readings."""
    apart = target - golden
    projected = np.sqrt(np.einsum("...i,...i", apart[..., :-1], apart[..., :-1]))
    return np.asarray(np.maximum(projected, np.abs(apart[..., -1])))


class PairedReadings(NamedTuple):
    """By weight and place, for the weights that both runs have in a step."""

    target: Array
    golden: Array
    rows: Array
    """The place of each in `WeightPartners.names`."""
    positions: Array
    """The places of each in the target's header and in the golden one."""


class WeightPartners:
    def __init__(self, target: TraceReader, golden: TraceReader) -> None:
        ours, theirs = ({w.name: w for h in trace.headers for w in h.weights} for trace in (target, golden))
        self.weights = list(ours.values())
        self.names = list(ours)
        our_states, their_states = ({s for h in trace.headers for s in h.states} for trace in (target, golden))
        self.states = sorted(our_states & their_states)
        """What only one optimizer keeps, or keeps under another name, shows in the updates."""
        self.unpaired: set[str] = set()
        self._rows = {name: row for row, name in enumerate(ours)}
        self._partners = {name: name for name in ours if name in theirs and ours[name].shape == theirs[name].shape}
        self._known: dict[tuple[int, int], tuple[Array, Array]] = {}

    def recent(self) -> RecentValues:
        return RecentValues(len(self.names), FIRST_STATE + len(self.states))

    def pair(self, target: StepOfTrace, golden: StepOfTrace) -> PairedReadings:
        key = id(target.header), id(golden.header)
        if key not in self._known:
            self._known[key] = self._positions(target, golden)
        rows, positions = self._known[key]
        return PairedReadings(self._take(target, positions[0]), self._take(golden, positions[1]), rows, positions)

    def _positions(self, target: StepOfTrace, golden: StepOfTrace) -> tuple[Array, Array]:
        taken = set(self._partners.values())
        theirs = {weight.name: position for position, weight in enumerate(golden.header.weights)}
        pairs = []
        for position, weight in enumerate(target.header.weights):
            if weight.name not in self._partners:
                free = [
                    n for n, w in enumerate(golden.header.weights) if w.shape == weight.shape and w.name not in taken
                ]
                if (nearest := _nearest(target.readings[position], golden.readings, free)) is not None:
                    self._partners[weight.name] = golden.header.weights[nearest].name
                    taken.add(self._partners[weight.name])
            if self._partners.get(weight.name) in theirs:
                pairs.append((self._rows[weight.name], position, theirs.pop(self._partners[weight.name])))
            else:
                self.unpaired.add(weight.name)
        self.unpaired.update(theirs)
        found = np.array(pairs, np.intp).reshape(-1, 3).T
        return found[0], found[1:]

    def _take(self, step: StepOfTrace, positions: Array) -> Array:
        """A state that an optimizer has not made yet is zero."""
        if step.header.states == self.states:
            return np.asarray(step.readings[positions])
        padded = np.concatenate([step.readings[positions], np.zeros((len(positions), 1, READING))], axis=1)
        places = [FIRST_STATE + step.header.states.index(s) if s in step.header.states else -1 for s in self.states]
        return padded[:, [*range(FIRST_STATE), *places]]


def _nearest(readings: Array, golden: Array, free: list[int]) -> int | None:
    """Weights that start alike, such as those of norms, are told apart by their gradients."""
    ours, theirs = readings[[WEIGHT, GRADIENT]], golden[free][:, [WEIGHT, GRADIENT]]
    errors = np.nan_to_num(share(distance(ours, theirs), np.maximum(ours[:, -1], theirs[..., -1])), nan=1.0)
    near = [(error.sum(), position) for error, position in zip(errors, free) if error[0] < _UNRELATED]
    return min(near)[1] if near else None
