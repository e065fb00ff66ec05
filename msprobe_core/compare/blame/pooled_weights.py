"""Weights that each run stores in its own way, such as fused or transposed ones, taken together.

Those below one pair of modules are pooled if they hold the same values in both runs. A pool is then measured in a way
that does not depend on where each value is stored.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from msprobe_core.compare.blame.held_weights import HeldWeight, held_weights
from msprobe_core.compare.blame.weights import (
    ComparedWeight,
    Snapshot,
    Step,
    path_of,
    step_of,
    storage_blur,
    unknown_gradient_error,
)
from msprobe_core.compare.graph.nodes import Graph, Observation
from msprobe_core.compare.pair.estimate import Difference
from msprobe_core.compare.pair.run import Side, value_of
from msprobe_core.compare.predict import constants as c
from msprobe_core.compare.predict.update_constants import OTHER_LAYOUT
from msprobe_core.dump.records import Call, Leaf
from msprobe_core.numerics.dtypes import Array

_Parts = dict[Leaf, HeldWeight]
"""One run's members of a pool, by the parameter as its module has it."""
_Measure = Callable[[Side, list[Leaf], list[Leaf]], Array | None]
"""Takes a pool's weights, and a tensor of the same shape for each of them."""


def pooled_weights(graph: Graph, rounding: float) -> list[ComparedWeight]:
    pairing = graph.pairing
    if not all(side.is_whole and side.has_backward and side.dump.header.format for side in pairing.sides):
        return []
    pools: dict[tuple[Call | None, bool], tuple[_Parts, _Parts]] = defaultdict(lambda: ({}, {}))
    for which, side in enumerate(pairing.sides):
        parameters = list(_stored_otherwise(graph, side))
        held = _held(side, parameters, pairing.has_updates) if parameters else {}
        for leaf in parameters:
            if (found := held.get(path_of(leaf))) is not None:
                pools[_paired_around(graph, side, leaf), len(leaf.shape) > 1][which][leaf] = found
    weights = (_pooled(graph, ours, theirs, rounding) for ours, theirs in pools.values() if ours and theirs)
    return [weight for weight in weights if weight is not None]


def _stored_otherwise(graph: Graph, side: Side) -> Iterator[Leaf]:
    """The parameters that have no partner of the same layout, each once."""
    seen = set()
    for value in graph.observations:
        is_alike = not value.difference.relation and value.error < max(OTHER_LAYOUT, _drift_bound(value))
        if value.role in ("weight", "state") and value.target and value.golden and is_alike:
            seen.add(value_of(value.target if side is graph.pairing.target else value.golden))
    modules = (call for call in side.calls if call.kind == "module")
    for module in modules:
        for leaf in module.tensors("parameters"):
            if value_of(leaf) not in seen and leaf.is_float and leaf.size:
                seen.add(value_of(leaf))
                yield leaf


def _drift_bound(value: Observation) -> float:
    """An optimizer moves a bias before a norm at random, until the two runs' values are unrelated."""
    return value.allowed if value.role == "state" else 0.0


def _held(side: Side, parameters: list[Leaf], has_updates: bool) -> dict[str, HeldWeight]:
    """Without optimizers, the gradients of the last backward pass take the place of those that they would receive."""
    if has_updates:
        return held_weights(side)
    records = (call for call in side.dump.calls if call.kind == "parameters_grad")
    gradients = {f"{call.module}.{leaf.path}".lstrip("."): leaf for call in records for leaf in call.tensors("output")}
    return {
        path: HeldWeight(gradients[path].call, leaf, gradients[path], None, {})
        for leaf in parameters
        if (path := path_of(leaf)) in gradients
    }


def _paired_around(graph: Graph, side: Side, parameter: Leaf) -> Call | None:
    """The target's innermost paired module around a parameter whose partner holds as many weights."""
    pairing = graph.pairing
    is_target = side is pairing.target
    for call in (parameter.call, *parameter.call.ancestors()):
        other = (pairing.partner if is_target else pairing.reverse).get(call)
        if other is not None and _count_weights(call) == _count_weights(other):
            return call if is_target else other
    return None


def _count_weights(call: Call) -> int:
    inside = (_count_weights(child) for child in call.children if child.kind == "module")
    return sum(leaf.size for leaf in call.tensors("parameters")) + sum(inside)


def _pooled(graph: Graph, ours: _Parts, theirs: _Parts, rounding: float) -> ComparedWeight | None:
    """None if the two do not hold the same values. Their gradients' norms are then all that can be compared."""
    pool = _Pool(graph, ours, theirs)
    if len({sum(held.before.size for held in parts.values()) for parts in (ours, theirs)}) > 1:
        return None
    noise = unknown_gradient_error(graph)
    for measure in (_by_rows, _by_statistics):
        before = pool.snapshot(measure, lambda held: held.before)
        if before is not None and before.difference.error <= c.GAIN * (rounding + noise):
            break
    else:
        return None
    first, other_first = next(iter(ours)), next(iter(theirs))
    step = pool.step(measure, noise)
    return ComparedWeight(
        module=first.call.module,
        label=first.label,
        record=first.call.name,
        golden_record=other_first.call.name,
        source=first.call.source,
        shape=first.shape,
        is_trained=True,
        gradient_error=noise,
        before=before,
        step=step,
        after=pool.snapshot(measure, lambda held: held.after) if measure is _by_rows else None,
        pooled=(tuple(map(path_of, ours)), tuple(map(path_of, theirs))),
    )


class _Pool:
    def __init__(self, graph: Graph, ours: _Parts, theirs: _Parts) -> None:
        self._graph = graph
        self._members = list(ours.values()), list(theirs.values())

    def snapshot(
        self, measure: _Measure, tensor_of: Callable[[HeldWeight], Leaf | None], scale: float = 1.0
    ) -> Snapshot | None:
        """`scale` divides the target's. None if a member lacks the tensor, or the measure does not apply."""
        measured, leaves = [], []
        for side, members in zip(self._graph.pairing.sides, self._members):
            tensors = [leaf for leaf in map(tensor_of, members) if leaf is not None and not leaf.nonfinite]
            numbers = (
                measure(side, [held.before for held in members], tensors) if len(tensors) == len(members) else None
            )
            if numbers is None:
                return None
            measured.append(numbers)
            leaves += tensors
        ours, theirs = (measured[0] / scale).tolist(), measured[1].tolist()
        length = max(math.hypot(*ours), math.hypot(*theirs))
        difference = Difference(math.dist(ours, theirs) / (length or 1.0), "fingerprints")
        return Snapshot(ours, theirs, difference, storage_blur(*leaves) * length)

    def step(self, measure: _Measure, noise: float) -> Step:
        """That of the first two members whose settings differ, if any do."""
        ours, theirs = self._members
        steps = [step_of(self._graph, held, theirs[0]) for held in ours]
        steps += [step_of(self._graph, ours[0], held) for held in theirs]
        step = next((step for step in steps if step.settings), steps[0])
        if not step.is_observed:
            return step._replace(error=noise)
        scales = [members[0].gradient_scale for members in self._members]
        if not self._graph.pairing.has_updates:
            scales[0] = self._graph.loss_scale
        norms = [
            math.hypot(*(held.gradient.norm for held in members if held.gradient)) / scale
            for members, scale in zip(self._members, scales)
        ]
        error = abs(norms[0] - norms[1]) / (max(norms) or 1.0)
        in_pool = partial(self.snapshot, tensor_of=lambda held: held.gradient, scale=scales[0] / scales[1])
        if gradients := in_pool(measure) or in_pool(_by_statistics):
            error = max(error, gradients.difference.error)
        return step._replace(norms=(norms[0], norms[1]), error=error)


def _by_rows(side: Side, weights: list[Leaf], tensors: list[Leaf]) -> Array | None:
    """A fingerprint whose signs come from the weights' own rows, so that rows may be stored in any order.

    A sine makes the signs: they change smoothly with a rounded weight, and do not line up with the weight itself.
    """
    projections = []
    for weight, tensor in zip(weights, tensors):
        keys, rows = side.dump.sketch(weight), side.dump.sketch(tensor)
        if keys is None or rows is None or len(weight.shape) < 2 or keys.shape != rows.shape:
            return None
        directions = keys.features / np.where(keys.norms, keys.norms, 1.0)[..., None]
        signs = np.sin(directions.reshape(keys.rows, -1) + np.arange(directions.shape[-1]))
        projections.append(signs.T @ rows.features.reshape(rows.rows, -1))
    return np.asarray(np.sum(projections, axis=0)).ravel()


def _by_statistics(side: Side, weights: list[Leaf], tensors: list[Leaf]) -> Array | None:
    """The extremes, the mean and the root mean square of all elements, in whatever order they are."""
    if any(None in leaf.statistics for leaf in tensors):
        return None
    highs, lows, means = (np.array([leaf.statistics[place] for leaf in tensors], float) for place in range(3))
    sizes = [leaf.size for leaf in tensors]
    spread = math.hypot(*(leaf.norm for leaf in tensors)) / math.sqrt(sum(sizes))
    return np.array([highs.max(), lows.min(), np.average(means, weights=sizes), spread])
