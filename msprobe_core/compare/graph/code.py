"""What kind of code made a value from the nearest values that were compared."""

from typing import NamedTuple

from msprobe_core.compare.graph.nodes import Graph, Node, Observation, Unpaired, Unrecorded
from msprobe_core.compare.pair.run import Side
from msprobe_core.dump.records import Call
from msprobe_core.ops.traits import Trait

_SIMPLE = Trait.REARRANGING | Trait.CAST | Trait.ADDITIVE | Trait.SELECTING
_FEW_STEPS = 16  # unknown code is taken to have as many
_MOST_SIMPLE = 32  # ops; more of them in a row make a long sum


class Code(NamedTuple):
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
    steps: int | None
    """The ops in it that round, or the gradients that are summed; None if some of it was not recorded."""


def code_of(graph: Graph, value: Observation) -> Code:
    target, gap = graph.pairing.target, value.gap()
    unpaired = [node for node in gap if isinstance(node, Unpaired)]
    calls = [(graph.pairing.sides[not node.in_target], node.call) for node in unpaired]
    if value.role != "passed":
        calls.append((target, value.call))
    each = [side.traits(call) for side, call in calls]
    traits = near = Trait.NONE
    for kind in each:
        traits |= kind
    for up in (up for node in unpaired for up in node.upstream if isinstance(up, Observation) and up.role == "output"):
        near |= target.traits(up.call)
    is_known_layer = value.role != "passed" and bool(each[-1])
    # Where every op is recorded, a gradient of unknown origin was only summed, or changed by a hook.
    is_seen = all(side.sees_every_op for side in graph.pairing.sides)
    is_summed = is_seen and value.phase == "backward"
    is_unseen = not (is_known_layer or is_summed) and any(isinstance(node, Unrecorded) for node in gap)
    # Two spellings of one function magnify error alike, so the simpler one tells how much.
    is_traced = not is_unseen or (is_seen and all(type(up) is not Unrecorded for up in value.upstream))
    spellings = (
        [kind for (side, call), kind in zip(calls, each) if side is own or call is value.call]
        for own in graph.pairing.sides
    )
    is_simple = (
        is_traced and len(calls) < _MOST_SIMPLE and any(all(kind & _SIMPLE for kind in own) for own in spellings)
    )
    is_approximated = bool((traits | near) & Trait.APPROXIMATED) and not (
        unpaired and (traits | near) & Trait.TWO_FORMULAS
    )
    is_gathered = value.of_weight or _is_broadcast(value)
    steps = None
    if is_simple and value.role == "passed" and value.phase != "backward":
        steps = sum(not own & Trait.REARRANGING for own in each)
    elif (count := max(len(value.upstream) if value.role != "output" else 0, len(calls))) > _FEW_STEPS:
        steps = count
    return Code(gap, calls, traits, is_unseen, is_simple and not is_gathered, is_approximated, is_gathered, steps)


def _is_broadcast(gradient: Observation) -> bool:
    is_own = gradient.phase == "backward" and gradient.role == "output" and gradient.subject is not None
    given = gradient.call.tensors("output") if is_own else []
    if len(given) != 1 or given[0].size <= gradient.leaf.size:
        return False
    return all(own in (1, full) for own, full in zip(gradient.leaf.shape[::-1], given[0].shape[::-1]))
