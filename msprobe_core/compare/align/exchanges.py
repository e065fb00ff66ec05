"""Follow a difference that arrived through communication back to the rank that sent it."""

from collections import Counter
from collections.abc import Hashable
from typing import NamedTuple

from msprobe_core.compare.pair.run import INPUTS, is_collective
from msprobe_core.dump.records import Call, Dump, Leaf

_SENDS = ("send", "isend")


class Exchange(NamedTuple):
    """One communication. It is equal on every rank that takes part."""

    channel: Hashable
    number: int


def exchanges(dump: Dump, rank: int) -> dict[Call, Exchange]:
    """Ranks meet in the same order within a group, and in each direction between two of them."""
    counts: Counter[Hashable] = Counter()
    found = {}
    for call in dump.calls:
        if is_collective(call) and not call.is_backward:
            channel: Hashable = call.group_ranks or ()
            if (peer := call.peer) is not None:
                channel = ("to", rank, peer) if call.op in _SENDS else ("to", peer, rank)
            found[call] = Exchange(channel, counts[channel])
            counts[channel] += 1
    return found


def contributions(call: Call) -> list[Leaf]:
    """The tensors that a rank puts into a communication; a receiver's buffer is none."""
    return [] if call.op in ("recv", "irecv") else call.tensors(*INPUTS)
