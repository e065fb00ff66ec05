"""What one step shows of each weight: its values before and after the optimizer, and the gradient in between."""

import math
from collections.abc import Hashable
from typing import Any, NamedTuple

from msprobe_core.compare.blame import constants as c
from msprobe_core.compare.blame.precision import Precision
from msprobe_core.compare.comparators import SettingDifference, setting_differences
from msprobe_core.compare.graph.nodes import Graph, Observation
from msprobe_core.compare.pair.estimate import Difference
from msprobe_core.compare.pair.run import Side, value_of
from msprobe_core.dump.records import Call, Leaf
from msprobe_core.numerics import fingerprint
from msprobe_core.numerics.dtypes import roundoff


class Snapshot(NamedTuple):
    """A weight of both runs at one moment."""

    ours: list[float]
    theirs: list[float]
    """The projections; for mindstudio-probe's dumps, the norm alone."""
    difference: Difference
    resolution: float
    """The length of an update that storage and fingerprints would blur."""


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


class Weight(NamedTuple):
    """It is small, and crosses process boundaries."""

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


class _Held(NamedTuple):
    """A parameter in one run's optimizer step."""

    call: Call
    before: Leaf
    gradient: Leaf | None
    after: Leaf | None
    settings: dict[str, tuple[str, Any]]


def weights_of(graph: Graph, precision: Precision) -> dict[tuple[str, str], Weight]:
    gradients: dict[Hashable, float] = {}
    for value in graph.observations:
        if value.subject is not None and value.of_weight:
            key = value_of(graph.weight_gradients.get(value, value.subject))
            gradients[key] = max(gradients.get(key, 0.0), value.error)
    for value, subject in graph.weight_gradients.items():
        gradients[value_of(subject)] = max(gradients.get(value_of(subject), 0.0), value.error)
    unknown = max((one.drift for one in graph.observations), default=0.0) * c.GRADIENT_GAIN
    ours, theirs = (
        _held(side) if graph.pairing.has_updates else {} for side in (graph.pairing.target, graph.pairing.golden)
    )
    weights: dict[tuple[str, str], Weight] = {}
    for value in graph.observations:
        leaf, other = value.target, value.golden
        is_weight = value.role in ("weight", "state") and not value.call.region
        if not (is_weight and leaf and other and leaf.size == other.size and leaf.is_float):
            continue
        is_trained = leaf.section != "buffers" and not leaf.label.startswith(("running_", "moving_"))
        error = math.inf if unknown and not is_trained else gradients.get(value_of(leaf), unknown)
        names = value.call.module, leaf.label, value.call.name, other.call.name, value.call.source
        weight = Weight(*names, leaf.shape, is_trained, error, _snapshot(graph, leaf, other, value))
        held = _take(ours, leaf), _take(theirs, other)
        weights.setdefault(weight[:2], _with_step(graph, weight, *held) if any(held) else weight)
    # The optimizer also holds the weights of layers that are never called, and all of them at level L1.
    for path in [path for path in ours if isinstance(path, tuple) and path in theirs]:
        one, other_one = ours[path], theirs[path]
        module, _, label = one.before.label.rpartition(".")
        if one.before.shape == other_one.before.shape:
            names = module, label, one.call.name, other_one.call.name, one.call.source
            error = gradients.get(value_of(one.before), math.inf if unknown else 0.0)
            weight = Weight(*names, one.before.shape, True, error, _snapshot(graph, one.before, other_one.before))
            weights.setdefault(weight[:2], _with_step(graph, weight, one, other_one))
    return weights


def _held(side: Side) -> dict[Hashable, _Held]:
    """By the value before the first step, and by the path in a tuple."""
    held: dict[Hashable, _Held] = {}
    for call in (call for call in side.dump.calls if call.kind == "optimizer"):
        settings = [side.vocabulary.canonical(call, group.settings) for group in call.groups]
        by_path = {path: own for group, own in zip(call.groups, settings) for path in group.parameters}
        gradients, after = (
            {leaf.label: leaf for leaf in call.tensors(part)} for part in ("gradients", "parameters_after")
        )
        for leaf in call.tensors("parameters"):
            one = _Held(call, leaf, gradients.get(leaf.label), after.get(leaf.label), by_path.get(leaf.label, {}))
            first = held.get((leaf.label,), one)
            held[(leaf.label,)] = held[value_of(first.before)] = first._replace(after=one.after)
    return held


def _take(held: dict[Hashable, _Held], leaf: Leaf) -> _Held | None:
    """By its origin, or by its path where the optimizer holds a master copy."""
    one = held.get(value_of(leaf)) or held.get((f"{leaf.call.module}.{leaf.label}".lstrip("."),))
    if one is not None:
        held.pop((one.before.label,), None)
    return one


def _with_step(graph: Graph, weight: Weight, ours: _Held | None, theirs: _Held | None) -> Weight:
    calls = [
        one.call if one else next(call for call in side.dump.calls if call.kind == "optimizer")
        for one, side in ((ours, graph.pairing.target), (theirs, graph.pairing.golden))
    ]
    scales = [float(call.settings.get("grad_scale") or 1.0) for call in calls]
    gradients = [one and one.gradient for one in (ours, theirs)]
    norms = [leaf.norm / scale if leaf else 0.0 for leaf, scale in zip(gradients, scales)]
    error = float(any(norms))
    if gradients[0] and gradients[1]:
        error = graph.ruler.measure(gradients[0], gradients[1], scales[0] / scales[1]).error
    found = setting_differences(ours.settings, theirs.settings, 0) if ours and theirs and any(norms) else []
    is_adaptive = any("eps" in one.settings or not one.settings for one in (ours, theirs) if one)
    where = calls[0].name, calls[1].name, calls[0].source, calls[1].source
    step = Step(*where, (norms[0], norms[1]), error, found, is_adaptive, (ours is not None, theirs is not None))
    if not (ours and theirs and ours.after and theirs.after):
        return weight._replace(step=step)
    if ours.before.size != theirs.before.size:  # each rank of one run updates only its shard
        return weight
    before, after = _snapshot(graph, ours.before, theirs.before), _snapshot(graph, ours.after, theirs.after)
    return weight._replace(step=step, before=before, after=after)


def _snapshot(graph: Graph, leaf: Leaf, other: Leaf, value: Observation | None = None) -> Snapshot:
    both = leaf.fingerprint and other.fingerprint
    ours, theirs = (
        fingerprint.unpack(one.fingerprint or b"", one.norm) if both else [one.norm] for one in (leaf, other)
    )
    blur = 2 * max(roundoff(leaf.dtype), roundoff(other.dtype), c.REGION_ROUNDINGS * c.FLOAT32)
    difference = graph.ruler.measure(leaf, other) if value is None else value.difference
    return Snapshot(ours, theirs, difference, blur * max(leaf.norm, other.norm))
