"""Differences in the code that provably change what is computed, however little that shows on one batch."""

from collections import Counter
from collections.abc import Iterator, Mapping
from functools import cache, partial
from typing import NamedTuple

from msprobe_core.compare.blame.conventions import is_convention, is_same_kernel
from msprobe_core.compare.blame.trail import UNDONE
from msprobe_core.compare.comparators import Objection, SettingDifference
from msprobe_core.compare.graph.nodes import Graph, Observation, Unpaired
from msprobe_core.compare.pair.pairing import Pairing
from msprobe_core.compare.pair.run import Side, changes_nothing
from msprobe_core.dump.records import Call
from msprobe_core.ops.arguments import DEFINING_IN_TRAINING
from msprobe_core.ops.traits import Trait

_GROSS = 10.0  # times a value's bound, which no healthy one comes near


class Proof(NamedTuple):
    value: Observation
    """The first value that it changes."""
    call: Call | None
    """The call whose setting differs."""
    may_be_undone: bool = False
    """Whether other code near it differs too, so that it may be another spelling of one computation."""
    is_plugins: bool = False
    is_measured: bool = False
    """Whether it rests on the size of an error, which an earlier cause may explain."""


def proofs(graph: Graph, objections: Mapping[Call, list[Objection]], rounding: float) -> Iterator[Proof]:
    """`rounding` is what a few ops add to exact inputs."""
    pairing = graph.pairing
    decisive = {call: [objection for objection in found if objection.decisive] for call, found in objections.items()}
    calls = [call for call, found in decisive.items() if found and call not in graph.scaling_calls]
    constants = Counter(call.parent for call in calls if call.kind == "api")
    are_written_alike = cache(partial(_are_written_alike, pairing))
    for call in calls:
        made = [graph.at[leaf] for leaf in call.tensors("output", "buffers_after") if leaf in graph.at]
        if not made or (call.region and pairing.has_updates):
            continue
        value = max(made, key=lambda output: output.error)
        is_alone = constants[call.parent] == 1 and are_written_alike(call.parent, pairing.partner[call].parent)
        # A constant can be applied in another place, or in other steps.
        may_be_moved = _takes_constant(pairing.target, call) and (
            (value.is_suspect and value.leaf.is_float) or not is_alone
        )
        is_plugins = not all(isinstance(objection, SettingDifference) for objection in decisive[call])
        yield Proof(value, call, not is_plugins and (may_be_moved or _restores_agreement(value, rounding)), is_plugins)
    yield from _behind_other_constants(graph, objections)
    for value in graph.observations:
        is_faint = value.error and value.phase == "forward" and not value.is_suspect
        if is_faint and _has_other_function(graph, value) and not _restores_agreement(value, rounding):
            yield Proof(value, None)
        elif value.error > _GROSS * value.allowed > 0 and _is_same_arithmetic(graph, value, objections):
            yield Proof(value, None, is_measured=True)


def _behind_other_constants(graph: Graph, objections: Mapping[Call, list[Objection]]) -> Iterator[Proof]:
    """Unrecorded code may leave an attribute such as `scaling` unused. If one differs, it gets no wide gain."""
    if graph.sees_every_op:
        return
    modules = {call for call, found in objections.items() if any(map(_is_other_constant, found))}
    for value in graph.observations if modules else ():
        module = value.scope
        is_own = module in modules and value.role == "passed" and value.phase == "forward"
        if module and is_own and not value.is_suspect and module.op == graph.pairing.partner[module].op:
            yield Proof(value, module, may_be_undone=True, is_measured=True)


def _is_other_constant(objection: Objection) -> bool:
    if not isinstance(objection, SettingDifference) or objection.decisive or objection.name in DEFINING_IN_TRAINING:
        return False
    return all(type(value) is float for value in objection.values)


def _is_same_arithmetic(graph: Graph, value: Observation, objections: Mapping[Call, list[Objection]]) -> bool:
    """One op with the same arguments is no other implementation, so a later norm that hides its error is no excuse."""
    call = value.call
    if value.difference.relation or call in objections or not is_same_kernel(graph, value):
        return False
    are_known = not any(up.is_hidden for up in value.operands(value.gap()))
    is_in_model = call.kind == "api" and call.parent is not None and not call.region
    return are_known and is_in_model and bool(graph.pairing.target.traits(call) & Trait.ARITHMETIC)


def _takes_constant(side: Side, call: Call) -> bool:
    return call.kind == "api" and bool(side.traits(call) & (Trait.ARITHMETIC | Trait.CHOOSING))


def _are_written_alike(pairing: Pairing, module: Call | None, other: Call | None) -> bool:
    sides = (pairing.target, module, pairing.partner), (pairing.golden, other, pairing.reverse)
    return not any(
        call not in paired and computes(side, call)
        for side, parent, paired in sides
        for call in side.children.get(parent, ())
    )


def _restores_agreement(value: Observation, rounding: float) -> bool:
    """As `scale=1` does for queries that were scaled before: the result agrees far better than an operand."""
    operands = (up for up in value.operands(value.gap()) if up.leaf.is_float and not is_convention(up, rounding))
    return any(up.error > UNDONE * max(value.error, rounding) for up in operands)


def computes(side: Side, call: Call) -> bool:
    return not side.traits(call) & (Trait.REARRANGING | Trait.CAST) and not is_inert(call)


def is_inert(call: Call) -> bool:
    return changes_nothing(call) and all(map(changes_nothing, call.backward))


def _has_other_function(graph: Graph, value: Observation) -> bool:
    """Whether one activation function stands for another, or for none, with nothing else around it that differs."""
    sides, calls = graph.pairing.sides, _own_calls(graph, value)
    names = [[side.op(call) for call in own] for side, own in zip(sides, calls)]
    are_activations = all(side.traits(call) & Trait.ACTIVATION for side, own in zip(sides, calls) for call in own)
    return are_activations and max(map(len, names)) == 1 and names[0] != names[1]


def _own_calls(graph: Graph, value: Observation) -> tuple[list[Call], list[Call]]:
    """Those by which each run computes the value from compared ones. Empty if some are unrecorded."""
    pairing = graph.pairing
    if value.role == "output":
        return [value.call], [pairing.partner[value.call]]
    found: tuple[list[Call], list[Call]] = [], []
    for node in value.gap():
        if not isinstance(node, Unpaired):
            return [], []
        if computes(pairing.sides[not node.in_target], node.call):
            found[not node.in_target].append(node.call)
    return found
