"""What one step shows of each weight: its values before and after the optimizer, and the gradient in between."""

import math
from collections.abc import Hashable, Iterator
from operator import sub
from typing import NamedTuple

from msprobe_core.compare.blame.held_weights import HeldWeight, held_weights
from msprobe_core.compare.comparators import CallPair, SettingDifference, setting_differences, with_remarks
from msprobe_core.compare.graph.nodes import Graph, Observation
from msprobe_core.compare.pair.estimate import Difference
from msprobe_core.compare.pair.run import Side, value_of
from msprobe_core.compare.predict import constants as c
from msprobe_core.compare.predict import update_constants as u
from msprobe_core.dump.records import Call, Leaf
from msprobe_core.numerics import fingerprint
from msprobe_core.numerics.dtypes import roundoff

WeightKey = tuple[str, str]
"""Its module and its name there."""


class Snapshot(NamedTuple):
    """A weight of both runs at one moment."""

    ours: list[float]
    theirs: list[float]
    """The projections; for mindstudio-probe's dumps, the norm alone."""
    difference: Difference
    resolution: float
    """The length of an update that storage and fingerprints would blur."""
    norms: tuple[float, float] = 0.0, 0.0
    rounding: float = 0.0
    """The most that a factor, rounded to the weight's dtype in each run, changes its norm by."""

    @property
    def has_same_layout(self) -> bool:
        """Whether the two runs' projections are of the same elements."""
        return len(self.ours) > 1 and self.difference.error < u.OTHER_LAYOUT and not self.difference.relation

    @property
    def comparable_error(self) -> float:
        """0 where the two runs store the weight in different layouts, since its error then says nothing."""
        return self.difference.error if self.has_same_layout else 0.0

    def since(self, start: "Snapshot") -> tuple[list[float], list[float]]:
        """How the weight has moved in each run."""
        return list(map(sub, self.ours, start.ours)), list(map(sub, self.theirs, start.theirs))


class StateDifference(NamedTuple):
    """One of the tensors that both optimizers keep for a weight, such as a moment, before the step."""

    name: str
    error: float
    norms: tuple[float, float]
    """0 where an optimizer has none yet."""

    @property
    def stretch(self) -> float:
        """How far the two norms are apart."""
        return abs(self.norms[0] - self.norms[1]) / (max(self.norms) or 1.0)


class Step(NamedTuple):
    """What the optimizers do with a weight."""

    call: str
    golden_call: str
    source: str
    golden_source: str
    norms: tuple[float, float]
    """Of the gradients that they receive; 0 where there is none."""
    error: float
    settings: list[SettingDifference]
    is_adaptive: bool
    held: tuple[bool, bool]
    """Whether an optimizer of each run holds the weight."""
    is_observed: bool = True
    """False if no hook saw one run's update. `error` is then that of the gradients which the backward passes gave."""
    other_code: tuple[bool, bool] = False, False
    """Whether, in each run, code that no hook saw has changed the weight."""
    state: StateDifference | None = None
    """The part of the state that differs most; None if there is none to compare."""
    by_optimizer: tuple[Snapshot, Snapshot] | None = None
    """The weight before and after the optimizers' own steps, where other code changes it too."""


class ComparedWeight(NamedTuple):
    """A weight of both runs in one step. It is small, and crosses process boundaries."""

    module: str
    label: str
    record: str
    golden_record: str
    source: str
    shape: list[int]
    is_trained: bool
    """False for a buffer, which the forward pass changes."""
    gradient_error: float
    """Of the gradient that the backward pass computed; infinite for a buffer that inexact values are averaged into."""
    before: Snapshot
    step: Step | None = None
    after: Snapshot | None = None
    """After the update; for a buffer, after the last call that changes it."""
    pooled: tuple[tuple[str, ...], tuple[str, ...]] | None = None
    """If it stands for weights that each run stores in its own way, such as fused ones: their paths in each run."""
    set_otherwise: tuple[tuple[WeightKey, Step], ...] = ()
    """Those of the target's pooled weights for which the optimizers have other settings."""

    @property
    def key(self) -> WeightKey:
        return self.module, self.label

    @property
    def is_matrix(self) -> bool:
        return len(self.shape) > 1


def weights_of(graph: Graph) -> dict[WeightKey, ComparedWeight]:
    gradients, unknown = _gradient_errors(graph), unknown_gradient_error(graph)
    ours, theirs = (_Untaken(side, graph.pairing.has_updates) for side in graph.pairing.sides)
    weights: dict[WeightKey, ComparedWeight] = {}
    for value, leaf, other in _weights_in_use(graph):
        is_trained = leaf.section != "buffers" and not leaf.label.startswith(("running_", "moving_"))
        error = math.inf if unknown and not is_trained else gradients.get(value_of(leaf), unknown)
        names = value.call.module, leaf.label, value.call.name, other.call.name, value.call.source
        weight = ComparedWeight(*names, leaf.shape, is_trained, error, _snapshot(graph, leaf, other, value))
        held, other_held = ours.take(leaf), theirs.take(other)
        if held or other_held:
            weight = _with_step(
                graph, weight, held or ours.like(other_held, leaf), other_held or theirs.like(held, other)
            )
        weights.setdefault(weight.key, weight)
    for weight in _weights_not_in_use(graph, ours, theirs, gradients, math.inf if unknown else 0.0):
        weights.setdefault(weight.key, weight)
    for key, after in _buffers_after(graph).items():
        if key in weights:
            weights[key] = weights[key]._replace(after=after)
    return weights


def _gradient_errors(graph: Graph) -> dict[Hashable, float]:
    """By the target's weight: the largest error of its gradient, or of one call's share of that."""
    subjects = {value: value.subject for value in graph.observations if value.subject and value.of_weight}
    errors: dict[Hashable, float] = {}
    for value, subject in (subjects | graph.weight_gradients).items():
        errors[value_of(subject)] = max(errors.get(value_of(subject), 0.0), value.error)
    return errors


def _weights_in_use(graph: Graph) -> Iterator[tuple[Observation, Leaf, Leaf]]:
    for value in graph.observations:
        leaf, other = value.target, value.golden
        is_weight = value.role in ("weight", "state") and not value.call.region
        if is_weight and leaf and other and leaf.size == other.size and leaf.is_float:
            yield value, leaf, other


def _weights_not_in_use(
    graph: Graph, ours: "_Untaken", theirs: "_Untaken", gradients: dict[Hashable, float], unknown: float
) -> Iterator[ComparedWeight]:
    """The optimizer also holds the weights of layers that are never called."""
    for path, held in ours.by_path.items():
        other = theirs.by_path.get(path)
        if other is not None and held.before.shape == other.before.shape:
            module, _, label = path.rpartition(".")
            names = module, label, held.call.name, other.call.name, held.call.source
            error = gradients.get(value_of(held.before), unknown)
            weight = ComparedWeight(*names, held.before.shape, True, error, _snapshot(graph, held.before, other.before))
            yield _with_step(graph, weight, held, other)


def _buffers_after(graph: Graph) -> dict[WeightKey, Snapshot]:
    return {
        (leaf.call.module, leaf.label): _snapshot(graph, leaf, value.golden, value)
        for leaf, value in graph.at.items()
        if leaf.section == "buffers_after" and leaf.is_float and value.golden
    }


def unknown_gradient_error(graph: Graph) -> float:
    """What rounding gives a gradient that was not measured."""
    return max((value.drift for value in graph.observations), default=0.0) * c.GRADIENT_GAIN


def path_of(parameter: Leaf) -> str:
    return f"{parameter.call.module}.{parameter.label}".lstrip(".")


class _Untaken:
    """The weights in one run's optimizer frames that no call has been seen to use yet."""

    def __init__(self, side: Side, has_updates: bool) -> None:
        self._side = side
        self.by_path = held_weights(side) if has_updates else {}
        self._by_value = {value_of(held.before): held for held in self.by_path.values()}

    def take(self, leaf: Leaf) -> HeldWeight | None:
        """By its origin, or by its path where the optimizer holds a master copy."""
        held = self._by_value.get(value_of(leaf)) or self.by_path.get(path_of(leaf))
        if held is not None:
            self.by_path.pop(held.before.label, None)
        return held

    def like(self, other: HeldWeight | None, leaf: Leaf) -> HeldWeight | None:
        """For a weight that is in no frame of this run, while the `other` run updates it by hand.

        It has stayed as it was, if the recorder has looked.
        """
        if other is None or other.is_observed or not self._side.dump.header.watches_weights:
            return None
        return HeldWeight(_first_frame(self._side), leaf, None, leaf, {})


def _first_frame(side: Side) -> Call:
    return next(call for call in side.dump.calls if call.kind == "optimizer")


def _with_step(
    graph: Graph, weight: ComparedWeight, ours: HeldWeight | None, theirs: HeldWeight | None
) -> ComparedWeight:
    step = step_of(graph, ours, theirs)
    if not step.is_observed:
        step = step._replace(error=weight.gradient_error)
    if ours is None or theirs is None:
        return weight._replace(step=step)
    if step.is_observed and ours.gradient and theirs.gradient:
        scale = ours.gradient_scale / theirs.gradient_scale
        step = step._replace(error=graph.ruler.measure(ours.gradient, theirs.gradient, scale).error)
    step = step._replace(state=_state_difference(graph, ours, theirs))
    if not (ours.after and theirs.after):
        return weight._replace(step=step)
    if ours.before.size != theirs.before.size:  # each rank of one run updates only its shard
        return weight
    if any(step.other_code) and ours.stepped and theirs.stepped:
        start, end = (_snapshot(graph, *leaves) for leaves in zip(ours.stepped, theirs.stepped))
        step = step._replace(by_optimizer=(start, end))
    before, after = _snapshot(graph, ours.before, theirs.before), _snapshot(graph, ours.after, theirs.after)
    return weight._replace(step=step, before=before, after=after)


def step_of(graph: Graph, ours: HeldWeight | None, theirs: HeldWeight | None) -> Step:
    """All that needs no measuring. Its `error` is that of a gradient which one run lacks."""
    call = ours.call if ours else _first_frame(graph.pairing.target)
    golden_call = theirs.call if theirs else _first_frame(graph.pairing.golden)
    norms = _received_norm(ours), _received_norm(theirs)
    present = [held for held in (ours, theirs) if held]
    observed = [held for held in present if held.is_observed]
    settings = setting_differences(ours.settings, theirs.settings, 0) if ours and theirs and any(norms) else []
    return Step(
        call=call.name,
        golden_call=golden_call.name,
        source=call.source,
        golden_source=golden_call.source,
        norms=norms,
        error=float(any(norms)),
        settings=with_remarks(CallPair(call, golden_call, graph.pairing), settings),
        is_adaptive=not observed or any("eps" in held.settings or not held.settings for held in observed),
        held=(ours is not None, theirs is not None),
        is_observed=len(observed) == len(present),
        other_code=(bool(ours and ours.has_other_code), bool(theirs and theirs.has_other_code)),
    )


def _received_norm(held: HeldWeight | None) -> float:
    return held.gradient.norm / held.gradient_scale if held and held.gradient else 0.0


def _state_difference(graph: Graph, ours: HeldWeight, theirs: HeldWeight) -> StateDifference | None:
    """Optimizers of two classes may keep different things, so only the names that both have count there."""
    if ours.state is None or theirs.state is None:
        return None
    is_same_class = ours.call.op == theirs.call.op and len({side.dump.framework for side in graph.pairing.sides}) == 1
    found = []
    for name in {**ours.state, **theirs.state}:
        leaf, other = ours.state.get(name), theirs.state.get(name)
        norms = leaf.norm if leaf else 0.0, other.norm if other else 0.0
        if leaf and other and leaf.shape == other.shape:
            found.append(StateDifference(name, graph.ruler.measure(leaf, other).error, norms))
        elif is_same_class and not (leaf and other):
            found.append(StateDifference(name, float(any(norms)), norms))
    return max(found, key=lambda difference: (difference.error, difference.name != "step"), default=None)


def _snapshot(graph: Graph, leaf: Leaf, other: Leaf, value: Observation | None = None) -> Snapshot:
    ours, theirs = [leaf.norm], [other.norm]
    if leaf.fingerprint and other.fingerprint:
        ours = fingerprint.unpack(leaf.fingerprint, leaf.norm)
        theirs = fingerprint.unpack(other.fingerprint, other.norm)
    difference = graph.ruler.measure(leaf, other) if value is None else value.difference
    norm, rounding = max(leaf.norm, other.norm), roundoff(leaf.dtype) + roundoff(other.dtype)
    return Snapshot(
        ours, theirs, difference, storage_blur(leaf, other) * norm, (leaf.norm, other.norm), rounding * norm
    )


def storage_blur(*leaves: Leaf) -> float:
    """The share of a weight's norm that its dtype and its summary leave open."""
    return 2 * max(*(roundoff(leaf.dtype) for leaf in leaves), u.SUMMARY_BLUR)
