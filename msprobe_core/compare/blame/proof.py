"""Differences in the code that provably change what is computed, however little that shows on one batch."""

from collections import Counter
from collections.abc import Iterator, Mapping
from functools import cache
from typing import NamedTuple

from msprobe_core.compare.comparators import Objection, SettingDifference
from msprobe_core.compare.graph.nodes import Graph, Observation, Unpaired, Unrecorded
from msprobe_core.compare.pair.run import Side, changes_nothing
from msprobe_core.dump.records import Call
from msprobe_core.ops.traits import Trait


class Proof(NamedTuple):
    value: Observation
    """The first value that it changes."""
    call: Call | None
    """The call whose setting differs."""
    may_be_undone: bool = False
    """Whether other code near it differs too, so that it may be another spelling of one computation."""
    is_plugins: bool = False


def proofs(graph: Graph, objections: Mapping[Call, list[Objection]]) -> Iterator[Proof]:
    pairing = graph.pairing
    decisive = [call for call, found in objections.items() if any(one.decisive for one in found)]
    decisive = [call for call in decisive if call not in graph.scaling_calls]
    differing_constants = Counter(call.parent for call in decisive if call.kind == "api")

    @cache
    def spelt_alike(parent: Call | None, other: Call | None) -> bool:
        sides = (pairing.target, parent, pairing.partner), (pairing.golden, other, pairing.reverse)
        return not any(
            call not in paired and computes(side, call)
            for side, one, paired in sides
            for call in side.children.get(one, ())
        )

    for call in decisive:
        made = [graph.at[leaf] for leaf in call.tensors("output", "buffers_after") if leaf in graph.at]
        if made and not (call.region and pairing.has_updates):
            # A constant can be applied in another place, or in other steps.
            is_constant = call.kind == "api" and bool(pairing.target.traits(call) & (Trait.ARITHMETIC | Trait.CHOOSING))
            is_alone = differing_constants[call.parent] == 1 and spelt_alike(call.parent, pairing.partner[call].parent)
            is_plugins = any(one.decisive and not isinstance(one, SettingDifference) for one in objections[call])
            yield Proof(
                max(made, key=lambda one: one.error), call, is_constant and not is_alone and not is_plugins, is_plugins
            )
    for value in graph.observations:
        if value.error and value.phase == "forward" and not value.is_suspect and _has_other_function(graph, value):
            yield Proof(value, None)


def computes(side: Side, call: Call) -> bool:
    return not side.traits(call) & (Trait.REARRANGING | Trait.CAST) and not is_inert(call)


def is_inert(call: Call) -> bool:
    return changes_nothing(call) and all(map(changes_nothing, call.backward))


def _has_other_function(graph: Graph, value: Observation) -> bool:
    """Whether one activation function stands for another, or for none, with nothing else around it that differs."""
    sides = graph.pairing.target, graph.pairing.golden
    if value.role == "output":
        calls = [[value.call], [graph.pairing.partner[value.call]]]
        if value.call.kind == "api" or value.call.op == calls[1][0].op:
            return False
    else:
        gap = value.gap()
        if not gap or any(isinstance(node, Unrecorded) for node in gap):
            return False
        unpaired = [node for node in gap if isinstance(node, Unpaired)]
        calls = [
            [node.call for node in unpaired if node.in_target == (side is sides[0]) and computes(side, node.call)]
            for side in sides
        ]
    names = [[side.op(call) for call in own] for side, own in zip(sides, calls)]
    are_activations = all(side.traits(call) & Trait.ACTIVATION for side, own in zip(sides, calls) for call in own)
    return are_activations and max(map(len, names)) == 1 and names[0] != names[1]
