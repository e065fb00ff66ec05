"""The values in which a step ends, where the calls that make them have no partner."""

from collections.abc import Container

from msprobe_core.compare.pair.pairing import Pairing
from msprobe_core.compare.pair.run import Side, value_of
from msprobe_core.dump.records import Call, Leaf
from msprobe_core.ops.traits import Trait


def loose_ends(side: Side, paired: Container[Call]) -> list[Leaf]:
    """What unpaired ops outside the model, or at its very end, compute and nothing computes from.

    In a step with gradients only what is differentiated counts: the rest is logging.
    """
    used = {
        value_of(leaf) for call in side.calls if not _only_moves(side, call) for leaf in call.tensors("input", "kwargs")
    }
    last = (call for call in side.calls if call.kind == "api" and (call.parent is None or call in side.last_calls))
    ends = []
    for call in reversed([call for call in last if not call.region]):
        outputs = [leaf for leaf in call.tensors("output")[:1] if leaf.is_float]
        if _only_moves(side, call):
            is_used = any(value_of(leaf) in used for leaf in call.tensors("output"))
            used.update(map(value_of, call.tensors("input", "kwargs")) if is_used else ())
        elif call not in paired and (call.backward or not side.has_backward):
            ends += [leaf for leaf in outputs if value_of(leaf) not in used]
    return ends[::-1]


def _only_moves(side: Side, call: Call) -> bool:
    """As `detach`, `cpu` and `item` do, through which a program takes a result away."""
    is_outside = call.kind == "api" and call.parent is None
    return is_outside and (bool(side.traits(call) & (Trait.REARRANGING | Trait.CAST)) or not call.tensors("output"))


def paired_ends(pairing: Pairing) -> list[tuple[Leaf, Leaf]]:
    """Two runs that end in as many values of the same sizes end in the same ones, such as a loss in two spellings."""
    ours, theirs = loose_ends(pairing.target, pairing.partner), loose_ends(pairing.golden, pairing.reverse)
    is_scaled = any(side.dump.header.loss_scale for side in (pairing.target, pairing.golden))
    return (
        list(zip(ours, theirs)) if [one.size for one in ours] == [one.size for one in theirs] and not is_scaled else []
    )
