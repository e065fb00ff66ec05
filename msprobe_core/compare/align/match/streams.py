"""A run's tokens laid end to end, so that runs of them can be looked for in the other run."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from msprobe_core.compare.align.structure.tokens import Tokens
from msprobe_core.numerics.dtypes import Array

NONE = -1


class _Segment(NamedTuple):
    """Real tokens of one row of one batch, whose positions follow each other."""

    batch: int
    row: int
    columns: Array
    is_step: bool
    """Whether it is a lone token after the first batch, as decoding feeds."""


class Stream:
    """Each array has an item for each real token, and a gap wherever no sequence can go on.

    A row of one batch is followed by the same row of the next, as in decoding.
    """

    def __init__(self, batches: list[Tokens], symbols: list[Array]) -> None:
        self.batches = batches
        gap = np.full((8, 1), NONE)
        blocks = [gap]
        for lane in _lanes(batches):
            for batch, row, columns, is_step in lane:
                tokens = batches[batch]
                given = NONE if tokens.positions is None else tokens.positions[row, columns]
                first = np.arange(len(columns)) == 0
                fields = symbols[batch][row, columns], batch, tokens.batch.time, row, columns, given, first, is_step
                blocks.append(np.stack(np.broadcast_arrays(*fields)))
            blocks.append(gap)
        self.symbol, self.batch, self.time, self.row, self.column, self.position, starts, steps = np.hstack(blocks)
        self.is_gap = self.batch == NONE
        self.is_boundary = starts != 0
        """Whether a segment starts here, or there is a gap."""
        self.is_step = steps == 1
        self.partner = np.full(len(self.symbol), NONE)
        """The same token's index in the other stream."""
        self.boundaries = np.flatnonzero(self.is_boundary)

    @property
    def is_free(self) -> Array:
        return np.asarray((self.partner == NONE) & ~self.is_gap)

    def segments(self) -> Iterator[slice]:
        ends = zip(self.boundaries.tolist(), self.boundaries[1:].tolist())
        return (slice(start, stop) for start, stop in ends if not self.is_gap[start])


def _lanes(batches: list[Tokens]) -> list[list[_Segment]]:
    lanes: list[list[_Segment]] = []
    open_lanes: dict[tuple[int, int, int, int], list[_Segment]] = {}
    awaited: Counter[int] = Counter()
    for number, tokens in enumerate(batches):
        replica, time, rows = tokens.batch.replica, tokens.batch.time, len(tokens.real)
        for row in range(rows):
            columns = np.flatnonzero(tokens.real[row])
            positions = np.arange(len(columns)) if tokens.positions is None else tokens.positions[row, columns]
            cuts = np.flatnonzero(np.diff(positions) != 1) + 1
            if rows == 1 and tokens.positions is not None and len(columns):
                cuts = _between_steps(positions, cuts, awaited if time else Counter())
                awaited = Counter((positions[np.append(cuts, len(positions)) - 1] + 1).tolist())
            parts = [part for part in np.split(columns, cuts) if len(part)]
            segments = [_Segment(number, row, part, len(part) == 1 and time > 0 and tokens.are_ids) for part in parts]
            # The row is packed, or is an engine's flat batch, in which neighbouring tokens belong to different
            # requests.
            if len(segments) > 1:
                lanes += (
                    [[segment] for segment in segments] if any(segment.is_step for segment in segments) else [segments]
                )
                continue
            if (lane := open_lanes.pop((replica, time - 1, rows, row), None)) is None:
                lanes.append(lane := [])
            lane += segments
            open_lanes[replica, time, rows, row] = lane
    return lanes


def _between_steps(positions: Array, cuts: Array, awaited: Counter[int]) -> Array:
    """In a flat batch, two requests may decode at neighbouring positions. `awaited` has where the last call's go on."""
    starts = [0, *cuts.tolist()]
    others = awaited - Counter(positions[starts].tolist())
    for start in starts:
        is_open = awaited[positions[start]] and start + 1 not in starts and start + 1 < len(positions)
        if is_open and others[positions[start + 1]] > 0:
            others[positions[start + 1]] -= 1
            starts.append(start + 1)
    return np.array(sorted(starts[1:]), int)
