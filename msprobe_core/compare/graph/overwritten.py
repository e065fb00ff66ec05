"""Tensors that are only there to be written into, as `buffer[:n]` is in `buffer[:n].copy_(x)`. No result has them."""

from msprobe_core.compare.pair.run import Side, value_of
from msprobe_core.dump.records import Call, Leaf
from msprobe_core.ops.traits import Trait


def overwrites(side: Side, call: Call) -> bool:
    """Whether an op keeps nothing of its first argument."""
    return call.op.endswith("_") and bool(side.traits(call) & Trait.OVERWRITING)


def overwritten(side: Side) -> set[Leaf]:
    """The first arguments of such ops, and the slices that were taken just for them."""
    found: set[Leaf] = set()
    for call in side.calls:
        if overwrites(side, call) and call.tensors("input"):
            value = value_of(call.leaves[0])
            made = side.producers.get(value)
            if made and side.op(made.call) in ("getitem", "narrow", "select") and side.first_use[value] == call.index:
                found.update((call.leaves[0], made))
    return found
