"""The values in which a step ends: what ops outside the model compute, and nothing computes from."""

from collections.abc import Container, Hashable, Sequence

from msprobe_core.compare.pair.pairing import Pairing
from msprobe_core.compare.pair.run import INPUTS, Side, is_collective, value_of
from msprobe_core.dump.records import Call, Leaf
from msprobe_core.ops.traits import Trait


def last_values(side: Side) -> list[Leaf]:
    """Those that follow from the model, and not only from the data."""
    following: set[Call] = set()
    for call in side.children.get(None, ()):
        makers = (side.producers.get(value_of(leaf)) for leaf in call.tensors(*INPUTS))
        if call.kind == "module" or any(made and (made.call.parent or made.call in following) for made in makers):
            following.add(call)
    return [leaf for leaf in _ends(side) if leaf.call.parent is not None or leaf.call in following]


def _ends(side: Side) -> list[Leaf]:
    """Floats, and chosen indices. In a step with gradients only what is differentiated counts: the rest is logging."""
    last = [call for call in side.calls if call.kind == "api" and (call.parent is None or call in side.last_calls)]
    last = [call for call in last if (_is_differentiated(side, call) or not side.has_backward) and not call.region]
    used = _used_by(side, side.calls) if last else set()
    ends = []
    for call in last:
        outputs = call.tensors("output")
        if _only_moves(side, call) or not outputs or not used.isdisjoint(map(value_of, outputs)):
            continue
        if outputs[0].is_float or Trait.CHOOSING in side.traits(call):
            ends.append(outputs[0])
    return ends


def _is_differentiated(side: Side, op: Call) -> bool:
    if side.dump.holds("gradients_of_modules_only"):
        return any(leaf.is_float and leaf.requires_grad is not False for leaf in op.tensors("output"))
    return bool(op.backward)


def _used_by(side: Side, calls: Sequence[Call]) -> set[Hashable]:
    """The values from which these calls compute something."""
    used: set[Hashable] = set()
    for call in reversed(calls):
        if not _only_moves(side, call) or not used.isdisjoint(map(value_of, call.tensors("output"))):
            used.update(map(value_of, call.tensors(*INPUTS)))
    return used


def _only_moves(side: Side, call: Call) -> bool:
    """As `detach`, `cpu`, `item` and `all_gather` do, through which a program takes a result away."""
    if call.kind != "api" or call.parent is not None:
        return False
    is_move = bool(side.traits(call) & (Trait.REARRANGING | Trait.CAST))
    return is_move or is_collective(call) or not call.tensors("output")


def is_used_later(side: Side, output: Leaf) -> bool:
    """Whether the program computes from an output of its model. What it computes then shows whether that matters."""
    later = [call for call in side.children[None] if call.index > output.call.index]
    return value_of(output) in _used_by(side, later)


def paired_ends(pairing: Pairing) -> list[tuple[Leaf, Leaf]]:
    """Two runs that end in as many values of the same sizes end in the same ones, such as a loss."""
    ours, theirs = _loose_ends(pairing.target, pairing.partner), _loose_ends(pairing.golden, pairing.reverse)
    is_scaled = any(side.dump.header.loss_scale for side in (pairing.target, pairing.golden))
    return (
        list(zip(ours, theirs))
        if [leaf.size for leaf in ours] == [leaf.size for leaf in theirs] and not is_scaled
        else []
    )


def _loose_ends(side: Side, paired: Container[Call]) -> list[Leaf]:
    return [leaf for leaf in _ends(side) if leaf.is_float and leaf.call not in paired]
