"""The evidence that two calls, one of each run, are the same call."""

import math
from collections import defaultdict
from collections.abc import Hashable
from functools import cached_property
from typing import NamedTuple

from msprobe_core.compare.pair.estimate import estimate, statistics_error
from msprobe_core.compare.pair.projections import Projections
from msprobe_core.compare.pair.run import INPUTS, Side, value_of
from msprobe_core.dump.names import UNKNOWN_CLASS
from msprobe_core.dump.records import Call, Leaf
from msprobe_core.numerics.pairwise import AGREE
from msprobe_core.ops.paths import without_wrappers

ENOUGH = 2.0
"""The score that pairs two calls: more than any one weak sign gives."""


def bare_path(call: Call) -> str:
    return without_wrappers(call.module)


def agree(target: Leaf, golden: Leaf) -> bool:
    difference = estimate(target, golden)
    # Statistics alone are blind to order, so they must match far more closely to mean as much.
    return difference.error < (AGREE / 5 if difference.method == "statistics" else AGREE)


class Weights(NamedTuple):
    """The parameters that a module's call uses, its children's included."""

    size: int
    largest: Leaf | None


class Features:
    """What is compared of the calls of one run."""

    def __init__(self, side: Side) -> None:
        self.side = side
        self._weights: dict[Call, Weights] = {}

    def weights(self, call: Call) -> Weights:
        if call not in self._weights:
            parts = [Weights(leaf.size, leaf) for leaf in self._parameters(call)]
            # A module that is called in a loop has its weights once.
            parts += [self.weights(child) for child in {inner.module: inner for inner in self.modules(call)}.values()]
            leaves = [part.largest for part in parts if part.largest is not None]
            largest = max(leaves, key=lambda leaf: (leaf.size, leaf.norm), default=None)
            self._weights[call] = Weights(sum(part.size for part in parts), largest)
        return self._weights[call]

    def has_weight(self, weight: Leaf) -> bool:
        """Whether a module of this run holds the values of a weight of the other run."""
        return any(_same_statistics(weight, own) for own in self._weights_by_magnitude.get(_magnitude(weight), ()))

    def has_tied_weight(self, call: Call) -> bool:
        """Whether it is a layer whose largest weight another module holds too."""
        weight = self.weights(call).largest
        if weight is None or not weight.origin or self.modules(call):
            return False
        return sum(own.origin == weight.origin for own in self._weights_by_magnitude.get(_magnitude(weight), ())) > 1

    @cached_property
    def _weights_by_magnitude(self) -> dict[tuple[int, int], list[Leaf]]:
        found: dict[tuple[int, int], list[Leaf]] = defaultdict(list)
        modules = {call.module: call for call in self.side.calls if call.kind == "module"}
        for call in modules.values():
            for leaf in call.tensors("parameters"):
                found[_magnitude(leaf)].append(leaf)
        return found

    @cached_property
    def projections(self) -> Projections:
        return Projections(self.side)

    def _parameters(self, call: Call) -> list[Leaf]:
        if call.leaves:
            return call.tensors("parameters")
        # In a dump of only ops, a module's weights are what its ops take that no call has made.
        own = (child for child in self.side.children.get(call, ()) if child.kind == "api")
        given = {value_of(leaf): leaf for child in own for leaf in child.tensors(*INPUTS) if self.side.is_weight(leaf)}
        return list(given.values())

    def inputs(self, call: Call) -> list[Leaf]:
        """A call's tensor arguments. For a module without recorded tensors, those of the first op inside it."""
        while not call.leaves and call in self.side.children:
            call = self.side.children[call][0]
        return [leaf for leaf in call.tensors(*INPUTS) if call.kind != "api" or not self.side.is_weight(leaf)][:4]

    def output(self, call: Call) -> Leaf | None:
        """A call's first result, or that of the last op inside it."""
        return next(iter(self.side.last_inside(call).tensors("output")), None)

    def modules(self, call: Call) -> list[Call]:
        return [child for child in self.side.children.get(call, ()) if child.kind == "module"]

    def name(self, call: Call) -> Hashable:
        return (call.kind, self.side.op(call), bare_path(call) if call.kind == "module" else "")

    def keys(self, call: Call) -> list[Hashable]:
        """Where to look for a call's partner: it shares at least one of these keys."""
        family = self.side.op(call) if call.kind == "api" else ""
        keys: list[Hashable] = [family, self.name(call)]
        if (output := self.output(call)) is not None:
            keys.append((family, *_magnitude(output)))
        if call.kind == "module":
            largest = self.weights(call).largest
            keys += [("path", bare_path(call))] + ([] if largest is None else [("weight", *_magnitude(largest))])
        return keys


def _magnitude(leaf: Leaf) -> tuple[int, int]:
    return leaf.size, round(50 * math.log(leaf.norm)) if leaf.norm else 0


class _Values(NamedTuple):
    """How the tensors at the two ends of two calls compare."""

    inputs: float
    """The share of the target's inputs that agree with one of the golden ones."""
    output: float | None
    """The error of the first output, if that agrees."""
    same_size: bool


def score(target: Call, golden: Call, ours: Features, theirs: Features) -> float:
    """Higher for likelier partners. API calls come here only with others of their op."""
    values = _compare_values(target, golden, ours, theirs)
    if not values.same_size and _is_fused_rightly(target, golden, ours, theirs):
        return -math.inf
    points = 0.25 if values.same_size else 0.0
    if bool(target.backward) == bool(golden.backward):
        points += 0.25
    # Closer is better: a residual stream changes little from one call to the next.
    points += 0.0 if values.output is None else 2.5 - 2 * values.output
    path, other_path = bare_path(target), bare_path(golden)
    if target.kind == "api":
        if not values.same_size and path != other_path and _weight_sizes(target, ours) != _weight_sizes(golden, theirs):
            return -math.inf  # one input, but another layer: a fused projection against one of its parts
        points += 1.75 * values.inputs
        points += 0.25 if target.source == golden.source else 0.0
        return points + 0.25 if path == other_path else points
    if not _same_extent(target, golden, ours, theirs, values):
        return -math.inf
    has_evidence = values.inputs or values.output is not None or path == other_path
    if not has_evidence and _belongs_elsewhere(ours.weights(target), theirs.weights(golden), theirs):
        return -math.inf
    is_other_layer = not (has_evidence or values.same_size) and ours.side.op(target) != theirs.side.op(golden)
    if is_other_layer and (ours.has_tied_weight(target) or theirs.has_tied_weight(golden)):
        return -math.inf  # an embedding has the weight of the output head that is tied to it
    name_points = 1.25 if path == other_path else 0.0
    if path.rpartition(".")[2] == other_path.rpartition(".")[2]:
        name_points += 0.5
    if ours.side.op(target) == theirs.side.op(golden):
        name_points += 1.0
    points += name_points
    return points + values.inputs + _weight_points(ours.weights(target), theirs.weights(golden))


def _is_fused_rightly(target: Call, golden: Call, ours: Features, theirs: Features) -> bool:
    """A fused projection is no partner of one of its parts. With other weights it may be, so that it can be blamed."""
    call, other = ours.side.last_inside(target), theirs.side.last_inside(golden)
    found = ours.projections.regrouping(call, other, theirs.projections)
    return found is not None and found.other_norms() is None


def _belongs_elsewhere(ours: Weights, theirs: Weights, golden: Features) -> bool:
    """An output projection has the class and size of the value projection, but another golden layer has its weight."""
    if ours.largest is None or theirs.largest is None or ours.largest.size != theirs.largest.size:
        return False
    return not _same_statistics(ours.largest, theirs.largest) and golden.has_weight(ours.largest)


def _same_statistics(weight: Leaf, other: Leaf) -> bool:
    """By statistics, so that a transposed weight counts; bfloat16 moves each by under 0.4%."""
    return (statistics_error(weight, other) or 0.0) < 5e-3


def _weight_sizes(call: Call, features: Features) -> list[int]:
    return [leaf.size for leaf in call.tensors(*INPUTS) if features.side.is_weight(leaf)][:1]


def _compare_values(target: Call, golden: Call, ours: Features, theirs: Features) -> _Values:
    inputs, other_inputs = ours.inputs(target), theirs.inputs(golden)
    share = sum(any(agree(leaf, other) for other in other_inputs) for leaf in inputs) / (len(inputs) or 1)
    output, other = ours.output(target), theirs.output(golden)
    if output is None or other is None:
        return _Values(share, None, False)
    return _Values(share, estimate(output, other).error if agree(output, other) else None, output.size == other.size)


def _same_extent(target: Call, golden: Call, ours: Features, theirs: Features, values: _Values) -> bool:
    """False where one module may be only a part of the other. Little is lost: unpaired modules are looked into."""
    inside, other_inside = ours.modules(target), theirs.modules(golden)
    op, other_op = ours.side.op(target), theirs.side.op(golden)
    share = _share(ours.weights(target), theirs.weights(golden))
    if op != other_op and (_holds_twin(golden, theirs, target, ours) or _holds_twin(target, ours, golden, theirs)):
        return False
    are_models = UNKNOWN_CLASS in (target.op, golden.op) and target.parent is golden.parent is None
    if are_models and values.inputs and values.same_size:
        return True  # an export has the model's own weights as constants of its ops, so they are not counted
    if values.inputs and values.output is not None:
        return share >= 0.6
    if not inside and not other_inside:
        # An idle dropout gives the same output as the activation before it.
        return op == other_op or values.output is None or bool(ours.weights(target).size)
    if op in map(theirs.side.op, _heaviest(golden, theirs)) or other_op in map(ours.side.op, _heaviest(target, ours)):
        return op == other_op and share >= 0.9
    # A fused layer may leave a quarter of its weights unrecorded, in a child that it never calls.
    return share >= (0.7 if values.inputs and values.same_size else 0.85)


def _holds_twin(outer: Call, features: Features, call: Call, others: Features) -> bool:
    """Whether a module inside `outer` has just the call's number of weights, and an input that is nearer to its."""
    size = others.weights(call).size
    if UNKNOWN_CLASS in (outer.op, call.op) and outer.parent is not None:  # no class tells a wrapper from its model
        gaps = [
            abs(features.weights(inner).size - size) for inner in features.modules(outer) if features.modules(inner)
        ]
        if others.modules(call) and min(gaps, default=math.inf) < abs(features.weights(outer).size - size):
            return True
    twins = [inner for inner in features.modules(outer) if 0 < features.weights(inner).size == size]
    if not twins or features.weights(outer).size == size:
        return False
    inputs = [others.inputs(call), features.inputs(twins[0]), features.inputs(outer)]
    if not all(inputs):
        return False
    own, inner, whole = (leaves[0] for leaves in inputs)
    return agree(own, inner) and estimate(own, inner).error < estimate(own, whole).error / 2


def _heaviest(call: Call, features: Features) -> list[Call]:
    """The modules directly inside a call, and those further in that hold most of its weights."""
    found, most = features.modules(call), features.weights(call).size / 2
    for inner in found:
        found += [child for child in features.modules(inner) if features.weights(child).size > most]
    return found


def _share(ours: Weights, theirs: Weights) -> float:
    return min(ours.size, theirs.size) / max(ours.size, theirs.size) if ours.size or theirs.size else 1.0


def _weight_points(ours: Weights, theirs: Weights) -> float:
    if ours.largest is None or theirs.largest is None:
        return 0.0 if ours.largest is theirs.largest else -3.0
    if ours.largest.shape != theirs.largest.shape and _share(ours, theirs) < 0.7:
        return -3.0
    points = 0.75 if ours.size == theirs.size else 0.5
    if ours.largest.size != theirs.largest.size:
        return points
    if not _same_statistics(ours.largest, theirs.largest):
        return points
    high, low = ours.largest.statistics[:2]
    return points + (0.5 if high == low else 3.0)  # untrained norms all have the same weights
