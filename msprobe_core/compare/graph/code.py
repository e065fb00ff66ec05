"""What kind of code made a value from the nearest values that were compared."""

from functools import lru_cache
from typing import NamedTuple

from msgspec import Struct

from msprobe_core.compare.graph.nodes import Graph, Node, Observation, Unpaired, Unrecorded
from msprobe_core.compare.pair.run import Side
from msprobe_core.dump.records import Call
from msprobe_core.ops.traits import Trait

_SIMPLE = Trait.REARRANGING | Trait.CAST | Trait.ADDITIVE | Trait.SELECTING
_FEW_STEPS = 16  # unknown code is taken to have as many
_MOST_SIMPLE = 32  # ops; more of them in a row make a long sum


class Code(Struct, frozen=True, gc=False):
    gap: list[Node]
    calls: list[tuple[Side, Call]]
    """The call that made the value, and those without a partner before it."""
    traits: Trait
    """Of all those calls together."""
    is_unseen: bool
    """Whether some of it was not recorded, and is no layer that the table of ops knows."""
    is_simple: bool
    """Whether it only moves, adds or scales elements."""
    is_approximated: bool
    """Whether it is, or may be one run's own spelling of, a function that libraries approximate."""
    is_gathered: bool
    """Whether it is a weight's or a broadcast operand's gradient: a sum whose errors may add up as its terms cancel."""
    is_layer: bool
    """Whether it is just one op or layer that the table knows."""
    steps: int | None
    """The ops in it that round, or the gradients that are summed; None if some of it was not recorded."""


class _Nature(NamedTuple):
    """What follows from the kinds of the ops alone, and so is the same wherever a line of code runs."""

    traits: Trait
    is_unseen: bool
    is_simple: bool
    is_approximated: bool
    roundings: int


_Op = tuple[Trait, bool, bool]
"""Its traits, and whether the target and the golden run have it."""


def code_of(graph: Graph, value: Observation) -> Code:
    sides, gap, is_passed = graph.pairing.sides, value.gap(), value.role == "passed"
    calls: list[tuple[Side, Call]] = []
    ops: list[_Op] = []
    near, has_unrecorded = Trait.NONE, False
    for node in gap:
        has_unrecorded |= isinstance(node, Unrecorded)
        if isinstance(node, Unpaired):
            side, is_shared = sides[not node.in_target], node.call is value.call
            calls.append((side, node.call))
            ops.append((side.traits(node.call), node.in_target or is_shared, not node.in_target or is_shared))
            for source in node.upstream:
                if isinstance(source, Observation) and source.role == "output":
                    near |= sides[0].traits(source.call)
    if not is_passed:
        calls.append((sides[0], value.call))
        ops.append((sides[0].traits(value.call), True, True))
    is_backward = value.phase == "backward"
    follows_unrecorded = has_unrecorded and Unrecorded in map(type, value.upstream)
    is_seen = graph.sees_every_op and (not is_backward or sides[0].sees_every_gradient)
    traits, is_unseen, is_simple, is_approximated, roundings = _nature_of(
        tuple(ops), near, is_passed, is_backward, is_seen, has_unrecorded, follows_unrecorded
    )
    is_gathered = value.of_weight or (is_backward and _is_broadcast(value))
    steps = None
    if is_simple and is_passed and not is_backward:
        steps = roundings
    elif (count := max(len(value.upstream) if value.role != "output" else 0, len(calls))) > _FEW_STEPS:
        steps = count
    is_simple, is_layer = is_simple and not is_gathered, not is_passed and len(ops) == 1 and bool(traits)
    return Code(gap, calls, traits, is_unseen, is_simple, is_approximated, is_gathered, is_layer, steps)


@lru_cache(maxsize=4096)
def _nature_of(
    ops: tuple[_Op, ...],
    near: Trait,
    is_passed: bool,
    is_backward: bool,
    sees_every_op: bool,
    has_unrecorded: bool,
    follows_unrecorded: bool,
) -> _Nature:
    """The last op made the value, unless that was only passed. `near` has the traits of the paired ops before them."""
    traits = Trait.NONE
    for kind, _, _ in ops:
        traits |= kind
    is_known_layer = not is_passed and bool(ops[-1][0])
    # Where every op is recorded, a gradient of unknown origin was only summed, or changed by a hook.
    is_summed = sees_every_op and is_backward
    is_unseen = has_unrecorded and not (is_known_layer or is_summed)
    # Two spellings of one function magnify error alike, so the simpler one tells how much.
    is_traced = not is_unseen or (sees_every_op and not follows_unrecorded)
    ours = all(kind & _SIMPLE for kind, in_target, _ in ops if in_target)
    theirs = all(kind & _SIMPLE for kind, _, in_golden in ops if in_golden)
    is_simple = is_traced and len(ops) < _MOST_SIMPLE and (ours or theirs)
    has_unpaired = bool(ops if is_passed else ops[:-1])
    has_two_formulas = has_unpaired and bool((traits | near) & Trait.TWO_FORMULAS)
    is_approximated = bool((traits | near) & Trait.APPROXIMATED) and not has_two_formulas
    roundings = sum(not kind & Trait.REARRANGING for kind, _, _ in ops)
    return _Nature(traits, is_unseen, is_simple, is_approximated, roundings)


def _is_broadcast(gradient: Observation) -> bool:
    if gradient.role != "output" or gradient.subject is None:
        return False
    given, shape = gradient.call.tensors("output"), gradient.leaf.tensor.shape
    if len(given) != 1 or given[0].tensor.shape == shape or given[0].size <= gradient.leaf.size:
        return False
    return all(own in (1, full) for own, full in zip(shape[::-1], given[0].tensor.shape[::-1]))
