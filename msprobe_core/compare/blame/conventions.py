"""Differences of the kind that two implementations have: in shape, in order, or in how a mask is written."""

import re
from collections.abc import Hashable

from msprobe_core.compare.graph.nodes import Graph, Observation, Unpaired
from msprobe_core.compare.measure.patterns import is_permutation
from msprobe_core.compare.pair.run import INPUTS

_NUMBER = re.compile(r"\d+")


def is_convention(value: Observation, rounding: float) -> bool:
    """The size of such an error says nothing. `rounding` is what a few ops add to exact inputs."""
    if value.target is None or value.golden is None:
        return False
    if value.difference.relation in ("shape", "layout", "mask") or value.leaf.dtype == "bool":
        return True
    return is_permutation(value.target, value.golden, value.error, rounding / 2 + value.drift)


def is_written_differently(graph: Graph, value: Observation) -> bool:
    """Whether the runs may compute the value with other code: in other classes, other ops, or unrecorded code."""
    if value.role == "output":
        return graph.pairing.target.op(value.call) != graph.pairing.golden.op(graph.pairing.partner[value.call])
    has_other_ops = any(type(node) is Unpaired for node in value.upstream)
    return value.role == "passed" and (has_other_ops or not graph.sees_every_op)


def is_same_kernel(graph: Graph, value: Observation) -> bool:
    """Whether one known op makes the value in both runs, from operands that have all been compared."""
    if value.role != "output" or value.phase != "forward" or is_written_differently(graph, value):
        return False
    if not graph.pairing.target.traits(value.call):
        return False
    calls = value.call, graph.pairing.partner[value.call]
    counts = {len(call.tensors(*INPUTS, "parameters")) for call in calls}
    return len(counts) == 1 and all(isinstance(source, Observation) for source in value.upstream)


def place_of(value: Observation) -> Hashable:
    """Equal for the same value of all layers."""
    call = value.call
    return value.phase, _NUMBER.sub("", call.module), call.op, call.source, value.leaf.path, *value.leaf.shape[1:]
