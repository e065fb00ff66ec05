"""Weights that each run stores in its own way, such as fused or transposed ones, taken together.

Those below one pair of modules are pooled if they hold the same values in both runs. A pool is then measured in a way
that does not depend on where each value is stored.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator

from msprobe_core.compare.blame.held_weights import HeldWeight, held_weights
from msprobe_core.compare.blame.pool_measures import PoolMeasures, as_one_matrix, as_one_vector, by_rows, by_statistics
from msprobe_core.compare.blame.weights import (
    ComparedWeight,
    Snapshot,
    Step,
    WeightKey,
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
from msprobe_core.numerics.dtypes import roundoff

_Parts = dict[Leaf, HeldWeight]
"""One run's members of a pool, by the parameter as its module has it."""
_BY_ROWS: PoolMeasures = by_rows, by_rows
_BY_STATISTICS: PoolMeasures = by_statistics, by_statistics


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
        if value.role not in ("weight", "state") or not (value.target and value.golden):
            continue
        if not value.difference.relation and value.error < max(OTHER_LAYOUT, _drift_bound(value)):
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
    if (found := pool.measures(c.GAIN * (rounding + noise))) is None:
        return None
    measure, before = found
    noise = max(noise, _error_of_jumps(graph))
    first, other_first = next(iter(ours)), next(iter(theirs))
    step, after = pool.step(measure, noise), pool.snapshot(measure, lambda held: held.after)
    if measure is _BY_STATISTICS and after is not None and all(map(any, after.since(before))):
        after = None  # statistics show that a run does not move the weight, but not how it moves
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
        after=after,
        pooled=(tuple(map(path_of, ours)), tuple(map(path_of, theirs))),
        set_otherwise=tuple(pool.set_otherwise().items()),
    )


def _error_of_jumps(graph: Graph) -> float:
    """A ReLU that falls the other way gives the weights before it far more error than rounding does."""
    gradients = (value for value in graph.observations if value.phase == "backward" and value.terms.jump)
    excused = (value for value in gradients if not (value.of_weight or value.is_hidden or value.is_suspect))
    return max((min(value.error, value.terms.jump) for value in excused), default=0.0)


class _Pool:
    def __init__(self, graph: Graph, ours: _Parts, theirs: _Parts) -> None:
        self._graph = graph
        self._members = list(ours.values()), list(theirs.values())
        self._keys = [(leaf.call.module, leaf.label) for leaf in ours]
        self._scales = [members[0].gradient_scale for members in self._members]
        """What each run's gradients are to be divided by."""
        if not graph.pairing.has_updates:
            self._scales[0] = graph.loss_scale

    def measures(self, bound: float) -> tuple[PoolMeasures, Snapshot] | None:
        """The finest by which the weights agree. Zeros or equal parts fit in several ways, and the gradients decide."""
        ours, theirs = ([held.before for held in members] for members in self._members)
        for candidates in ([_BY_ROWS], as_one_matrix(ours, theirs), as_one_vector(ours, theirs), [_BY_STATISTICS]):
            measured = ((measure, self.snapshot(measure, lambda held: held.before)) for measure in candidates)
            fitting = [(measure, before) for measure, before in measured if before and before.difference.error <= bound]
            if len(fitting) > 1:
                fitting = [(measure, before) for measure, before in fitting if self._gradients_fit(measure, bound)]
            if len(fitting) == 1:
                return fitting[0]
        return None

    def _gradients_fit(self, measure: PoolMeasures, bound: float) -> bool:
        gradients = self._gradients(measure)
        return gradients is not None and gradients.difference.error <= bound

    def _gradients(self, measure: PoolMeasures) -> Snapshot | None:
        return self.snapshot(measure, lambda held: held.gradient, self._scales[0] / self._scales[1])

    def set_otherwise(self) -> dict[WeightKey, Step]:
        """The target's members for which the optimizers have other settings."""
        ours, theirs = self._members
        pairs = [(key, held, theirs[0]) for key, held in zip(self._keys, ours)]
        pairs += [(self._keys[0], ours[0], other) for other in theirs[1:]]
        steps = ((key, step_of(self._graph, held, other)) for key, held, other in pairs)
        return {key: step for key, step in steps if any(difference.decisive for difference in step.settings)}

    def snapshot(
        self, measures: PoolMeasures, tensor_of: Callable[[HeldWeight], Leaf | None], scale: float = 1.0
    ) -> Snapshot | None:
        """`scale` divides the target's. None if a member lacks the tensor, or the measure does not apply."""
        measured, leaves, norms = [], [], []
        for side, members, measure in zip(self._graph.pairing.sides, self._members, measures):
            tensors = [leaf for leaf in map(tensor_of, members) if leaf is not None and not leaf.nonfinite]
            numbers = (
                measure(side, [held.before for held in members], tensors) if len(tensors) == len(members) else None
            )
            if numbers is None:
                return None
            measured.append(numbers)
            leaves += tensors
            norms.append(math.hypot(*(leaf.norm for leaf in tensors)))
        ours, theirs = (measured[0] / scale).tolist(), measured[1].tolist()
        length = max(math.hypot(*ours), math.hypot(*theirs))
        if measures is not _BY_STATISTICS:  # a few projections can be short by chance
            length = max(length, norms[0] / scale, norms[1])
        difference = Difference(math.dist(ours, theirs) / (length or 1.0), "fingerprints")
        rounding = 2 * max(roundoff(leaf.dtype) for leaf in leaves) * max(norms)
        return Snapshot(ours, theirs, difference, storage_blur(*leaves) * length, (norms[0], norms[1]), rounding)

    def step(self, measure: PoolMeasures, noise: float) -> Step:
        """That of the first members whose settings differ, if any do."""
        ours, theirs = self._members
        step = next(iter(self.set_otherwise().values()), None) or step_of(self._graph, ours[0], theirs[0])
        if not step.is_observed:
            return step._replace(error=noise)
        norms = [
            math.hypot(*(held.gradient.norm for held in members if held.gradient)) / scale
            for members, scale in zip(self._members, self._scales)
        ]
        error = abs(norms[0] - norms[1]) / (max(norms) or 1.0)
        if gradients := self._gradients(measure) or self._gradients(_BY_STATISTICS):
            error = max(error, gradients.difference.error)
        return step._replace(norms=(norms[0], norms[1]), error=error)
