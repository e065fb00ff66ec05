"""Match two runs' tokens by content, in stretches as long as possible.

Positions and masks may be the very fault, so they only say where a stretch can begin and break ties.
"""

from collections import deque

import numpy as np

from msprobe_core.compare.align.match.streams import NONE, Stream
from msprobe_core.numerics.dtypes import Array


class _Search:
    """One stream, as the place to look for stretches of the other."""

    def __init__(self, stream: Stream, taken: int) -> None:
        self.stream, self.taken = stream, taken
        self.free = np.where(stream.is_gap, taken, stream.symbol)
        """The symbols, with a number that the other stream lacks in place of gaps and matched tokens."""
        self._order = np.argsort(stream.symbol, kind="stable")
        self._sorted = stream.symbol[self._order]
        self.openings = [self._opening(segment) for segment in stream.segments() if not stream.is_step[segment.start]]
        self.can_open = stream.is_boundary & ~stream.is_step
        self.can_open[[start for _, start in self.openings]] = True

    def _opening(self, segment: slice) -> tuple[int, int]:
        """The length of a segment, and its first token after any run of one symbol, which may be padding."""
        symbols = self.stream.symbol[segment]
        run = int(np.argmax(symbols != symbols[0]))
        return len(symbols), segment.start + (run if run > 1 else 0)

    def find(self, symbol: int) -> Array:
        start, stop = np.searchsorted(self._sorted, [symbol, symbol + 1])
        places = self._order[start:stop]
        return np.asarray(places[self.free[places] == symbol])

    def is_anchored(self, places: Array | int) -> Array:
        """Whether a sequence can begin there, or goes on from a matched token."""
        stream = self.stream
        return np.asarray(self.can_open[places] | stream.is_boundary[places] | (stream.partner[places - 1] != NONE))

    def holds_segment(self, start: int, length: int) -> bool:
        first, last = np.searchsorted(self.stream.boundaries, [start, start + length], side="right")
        return int(last - first + self.is_anchored(start)) > 1


def tile(target: Stream, golden: Stream) -> None:
    """Fill in the partners of both streams."""
    ours, theirs = _Search(target, -2), _Search(golden, -3)
    seeds = [
        (length, int(here.stream.time[start]), start, here, there)
        for here, there in ((theirs, ours), (ours, theirs))
        for length, start in here.openings
    ]
    seeds.sort(key=lambda seed: (-seed[0], -seed[1]))
    # Match whole sequences first. Otherwise a prefix that two sequences share could be matched to the wrong one.
    for whole_only in (True, False):
        sequels: deque[tuple[int, _Search, _Search]] = deque()
        for _, _, start, here, there in seeds:
            if here.free[start] >= 0:
                places = there.find(here.free[start])
                sequels += _match(start, places[~there.stream.is_step[places]], here, there, whole_only)
        while sequels:
            start, here, there = sequels.popleft()
            if here.free[start] >= 0:
                sequels += _match(start, _sequels(start, here, there), here, there, whole_only)


def _sequels(start: int, here: _Search, there: _Search) -> Array:
    """Where the other run may go on with the token after a matched one."""
    stream, before = there.stream, here.stream.partner[start - 1]
    places = there.find(here.free[start])
    places = places[there.is_anchored(places)]
    counts_on = (stream.position[places] == stream.position[before] + 1) & (stream.position[before] != NONE)
    delay = stream.time[places] - stream.time[before]
    fits = ~stream.is_step[places] | (delay == 1) | counts_on
    return np.asarray(places[fits & counts_on] if (fits & counts_on).any() else places[fits])


def _match(
    start: int, places: Array, here: _Search, there: _Search, whole_only: bool
) -> list[tuple[int, _Search, _Search]]:
    """Take the longest stretch from `start` on, if it is no accident. Returns the tokens that follow it."""
    if not len(places):
        return []
    length = 1
    while len(longer := places[there.free[places + length] == here.free[start + length]]):
        places, length = longer, length + 1
    place = int(places[np.lexsort((-places, there.stream.time[places], there.is_anchored(places)))[-1]])
    ends = (here, start), (there, place)
    cuts = np.flatnonzero(np.logical_or(*(side.stream.is_boundary[at + 1 : at + length + 1] for side, at in ends)))
    # Stop at the last boundary. A match beyond it only shows that the next sequences begin alike.
    length = int(cuts[-1]) + 1 if len(cuts) else length
    signs = sum(int(side.is_anchored(at)) + int(side.stream.is_boundary[at + length]) for side, at in ends)
    if not any(side.holds_segment(at, length) for side, at in ends) and (whole_only or signs < 2 or length < 2):
        return []
    back = 0
    while here.free[start - back - 1] == there.free[place - back - 1]:
        if any(side.stream.is_boundary[at - back] for side, at in ends):
            break
        back += 1
    for (side, at), (_, other) in (ends, ends[::-1]):
        side.stream.partner[at - back : at + length] = np.arange(other - back, other + length)
        side.free[at - back : at + length] = side.taken
    return [
        (at + length, side, other)
        for (side, at), (other, _) in (ends, ends[::-1])
        if not side.stream.is_boundary[at + length]
    ]
