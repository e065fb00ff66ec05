"""Values that differ by design in a quantised run, because a factor for each channel is applied in another layer.

SmoothQuant and AWQ move factors from a layer's columns into the layer before it. A norm is folded into the rows of the
layer before it, and a ReLU fused with them. Such values are not judged, and hand on none of their difference: so
whatever uses them must agree again.
"""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from msprobe_core.compare.graph.nodes import Graph, Node, Observation
from msprobe_core.compare.pair.run import INPUTS, STATE, Side, value_of
from msprobe_core.compare.predict.operation import rms
from msprobe_core.compare.predict.precision import Precision
from msprobe_core.compare.predict.quantised.layers import LayerPair
from msprobe_core.dump.records import Call, Leaf
from msprobe_core.numerics.dtypes import Array
from msprobe_core.ops.traits import Trait

_BOTH_AXES = frozenset((0, 1))
_ALIKE = 3.0
_LEAST_EXCESS = 0.5  # of a grid's noise, which is itself known only to a tenth
_RECTIFIERS = ("relu", "relu6")


@dataclass
class MovedScales:
    weights: set[Node] = field(default_factory=set)
    """Those of unquantised layers that have taken the factors."""
    values: set[Node] = field(default_factory=set)
    sources: dict[LayerPair, str] = field(default_factory=dict)
    """For a layer whose columns have factors, the path of the layer that undoes them."""
    unscaled_biases: set[str] = field(default_factory=set)
    """The paths of the layers whose bias is as in the other run, and not zero."""


def find_moved_scales(graph: Graph, precision: Precision, layers: Mapping[Call, LayerPair]) -> MovedScales:
    """It also fills in the `moved_axes` of the layers."""
    moved = MovedScales()
    _fold(graph, layers, moved)
    by_module = {pair.target_call.module: pair for pair in layers.values() if pair.target_call}
    weights = [value for value in graph.observations if value.role == "weight" and value.leaf.is_float]
    weighted = {value.call.module for value in weights if value.leaf.section == "parameters"} | by_module.keys()
    differing: dict[str, list[Observation]] = defaultdict(list)
    for value in weights:
        pair = by_module.get(value.call.module)
        if _has_row_factors(pair) if pair else value.error > precision.storage(value):
            differing[value.call.module].append(value)
    places = {node: place for place, node in enumerate(graph.nodes)} if differing else {}
    for call, pair in layers.items() if differing else ():
        given = pair.input_of(call)
        before = sorted(_back_to_layers(given, weighted), key=places.__getitem__) if given else []
        owners = (node.call.module for node in before if isinstance(node, Observation) and node.role == "weight")
        for owner in differing.keys() & set(owners):
            scaled = _reached(differing[owner], before, precision.rounding)
            if given is None or given not in scaled or not all(_passes_factors(graph, node) for node in scaled):
                continue
            if _has_column_factors(pair, call, given.error):
                pair.moved_axes.add(1)
                moved.sources[pair] = owner
                moved.weights.update(differing[owner])
                moved.values |= scaled - moved.weights
                if owner in by_module:
                    by_module[owner].moved_axes.add(0)
    biases = (value for value in weights if value.leaf.label == "bias" and value.leaf.norm)
    moved.unscaled_biases = {value.call.module for value in biases if value.error <= precision.storage(value)}
    return moved


def _has_row_factors(pair: LayerPair) -> bool:
    if pair.is_rounded_only or 0 in pair.moved_axes:
        return False
    if pair.has_tensors:
        return (rescaling := pair.rescaling(_BOTH_AXES)) is not None and rescaling.rows is not None
    fault = pair.plain_fidelity and pair.plain_fidelity.fault
    return fault is not None and fault.kind == "scale"


def _has_column_factors(pair: LayerPair, call: Call, input_error: float) -> bool:
    """Or a fault, which hides them. Summaries show only that the weight has changed about as much as its input."""
    fidelity, noise = pair.plain_fidelity, pair.quantised.grid.noise
    if fidelity is None or fidelity.fault:
        return fidelity is not None
    if pair.has_tensors:
        rescaling, inputs = pair.rescaling(_BOTH_AXES), pair.inputs(call)
        if rescaling is None or rescaling.columns is None:
            return False
        return inputs is None or _bring_nearer(rescaling.columns, *inputs)
    excess = math.sqrt(max(0.0, fidelity.error**2 - noise**2))
    is_alike = input_error / _ALIKE < excess / rms(pair.weight) < input_error * _ALIKE
    return is_alike and excess > _LEAST_EXCESS * noise and not fidelity.clipping


def _bring_nearer(factors: Array, ours: Array, theirs: Array) -> bool:
    """Small columns that round to zero seem scaled too. Only moved scales fit the input, but for a common factor."""
    sizes = [np.linalg.norm(own, axis=0) for own in (ours, theirs)]
    is_known = (sizes[0] > 0) & (sizes[1] > 0) & (factors > 0)
    wanted, found = np.log(sizes[1][is_known] / sizes[0][is_known]), np.log(factors[is_known])
    return bool(is_known.any() and (wanted - found).var() < wanted.var() / 2)


def _back_to_layers(start: Observation, weighted: set[str]) -> set[Node]:
    """The value and all that it is computed from, back into the nearest modules with weights."""
    found: set[Node] = set()
    pending: list[tuple[Node, str | None]] = [(start, None)]
    while pending:
        node, inside = pending.pop()
        if isinstance(node, Observation):
            module = (node.scope or node.call).module if node.role == "passed" else node.call.module
            if inside not in (None, module):
                continue
            inside = module if module in weighted else None
        if node not in found:
            found.add(node)
            pending += [(source, inside) for source in node.upstream]
    return found


def _reached(weights: list[Observation], nodes: list[Node], rounding: float) -> set[Node]:
    """The weights, and those of the nodes that they change."""
    reached: set[Node] = set(weights)
    for node in nodes:
        if reached.intersection(node.upstream) and not (isinstance(node, Observation) and node.error <= rounding):
            reached.add(node)
    return reached


def _passes_factors(graph: Graph, node: Node) -> bool:
    """Of the activation functions, only ReLU lets a factor through."""
    side = graph.pairing.target
    if not isinstance(node, Observation) or node.role != "output":
        return True
    return Trait.ACTIVATION not in side.traits(node.call) or side.op(node.call).endswith("relu")


def _fold(graph: Graph, layers: Mapping[Call, LayerPair], moved: MovedScales) -> None:
    """The layer's output stands for what the other run makes of its own with a norm and a ReLU."""
    users: dict[Side, dict[object, Call]] = {}
    seen: dict[tuple[bool, object], list[Observation]] = defaultdict(list)
    for value in graph.observations:
        if value.phase == "forward" and value.target and value.golden:
            seen[True, value_of(value.target)].append(value)
            seen[False, value_of(value.golden)].append(value)
    for call, pair in layers.items():
        other = pair.partner_of(call)
        if other is None or not call.tensors("output") or not other.tensors("output"):
            continue
        if pair.other_side not in users:
            users[pair.other_side] = _first_users(pair.other_side)
        output = call.tensors("output")[0]
        stages = _absorbed(graph, pair, output, other.tensors("output")[0], users[pair.other_side])
        earlier = {value_of(leaf) for leaf in stages[:-1]}
        values = seen[pair.in_target, value_of(output)]
        moved.values.update(
            value
            for value in values
            if value_of((value.golden if pair.in_target else value.target) or output) in earlier
        )


def _first_users(side: Side) -> dict[object, Call]:
    """The layer or else the op that first takes each value."""
    users: dict[object, Call] = {}
    for call in side.calls:
        if (given := call.tensors(*INPUTS)) and side.traits(call):
            known = users.setdefault(value_of(given[0]), call)
            if known.parent is call:
                users[value_of(given[0])] = call
    return users


def _absorbed(graph: Graph, pair: LayerPair, output: Leaf, theirs: Leaf, users: dict[object, Call]) -> list[Leaf]:
    """The other run's output, and its values after each step that the quantised layer has taken in."""
    side, stages = pair.other_side, [theirs]
    partners = graph.pairing.reverse if pair.in_target else graph.pairing.partner
    norm = users.get(value_of(theirs))
    is_kept = norm is not None and norm in partners and (norm.kind != "module" or partners[norm].tensors(*STATE))
    if norm is not None and side.op(norm).startswith("batchnorm") and not is_kept:
        pair.moved_axes.add(0)
        pair.folded_norm = norm
        stages += norm.tensors("output")[:1]
    after = users.get(value_of(stages[-1]))
    if after is not None and side.op(after) in _RECTIFIERS and (output.statistics[1] or 0.0) >= 0:
        stages += after.tensors("output")[:1]
    return stages
