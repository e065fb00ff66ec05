"""Assemble an activation or its gradient: a row for each token that both runs have."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from msprobe_core.compare.align.match.axes import AxisReading, is_sequence_first, readings
from msprobe_core.compare.align.match.sequences import TokenMap
from msprobe_core.compare.align.match.shards import Split, common_split, splits
from msprobe_core.compare.align.match.streams import NONE
from msprobe_core.compare.align.merge.assembly import Assembly, Pair, Share, versions_of
from msprobe_core.compare.align.merge.numbered import compare_numbered
from msprobe_core.compare.align.structure.pieces import Piece, copy_classes
from msprobe_core.compare.align.structure.run import Coordinates, Pieces, Run
from msprobe_core.numerics.dtypes import Array


@dataclass
class Activations:
    runs: tuple[Run, Run]
    tokens: TokenMap
    interleaved: set[int] = field(default_factory=set)
    """The widths of fused projections whose columns the runs have in different orders."""
    divides_tokens: list[bool] = field(default_factory=lambda: [False, False])
    """Whether each run was seen to use sequence parallelism."""

    def __post_init__(self) -> None:
        self._sides = self.tokens.target, self.tokens.golden
        self._sequence_first = [is_sequence_first(run, side) for run, side in zip(self.runs, self._sides)]

    def pair(self, ours: Pieces, theirs: Pieces, is_positional: bool, is_gradient: bool) -> Pair | None:
        """None where the pieces cannot be assembled. A positional tensor depends on where a run put each token."""
        ours, theirs = _without_empty_batches(ours), _without_empty_batches(theirs)
        held = [piece for side in (ours, theirs) for pieces in side.values() for piece in pieces]
        if not (ours and theirs) or any(piece.row_axes < 0 or piece.tensor.masked or not piece.size for piece in held):
            return None
        pair = self._by_tokens(ours, theirs, is_positional, is_gradient)
        return compare_numbered(pair) if pair and any(piece.is_numbered for piece in held) else pair

    def _by_tokens(self, ours: Pieces, theirs: Pieces, is_positional: bool, is_gradient: bool) -> Pair | None:
        for reading, other in self._readings(ours, theirs):
            if is_gradient and (reading.is_shared or other.is_shared):  # it is a sum over the batch
                break
            found = common_split(_splits(reading), _splits(other))
            if found is not None:
                common = self._common(reading, other, is_positional)
                self.divides_tokens = [
                    seen or own_reading.is_divided for seen, own_reading in zip(self.divides_tokens, (reading, other))
                ]
                return self._pair((reading, other), found, common) if len(common) else None
        return self._as_they_are(ours, theirs)

    def _readings(self, *sides: Pieces) -> Iterator[tuple[AxisReading, AxisReading]]:
        ours, theirs = (list(readings(*side)) for side in zip(sides, self._sides, self._sequence_first))
        pairs = [(own, other) for own in ours for other in theirs]
        pairs = [
            pair
            for pair in pairs
            if not (all(reading.is_loose for reading in pair) and any(reading.is_tail for reading in pair))
        ]
        # Where a shape fits several ways, the other run's way is likeliest.
        yield from sorted(pairs, key=lambda pair: (pair[0].is_loose + pair[1].is_loose, pair[0].axes != pair[1].axes))

    def _common(self, ours: AxisReading, theirs: AxisReading, is_positional: bool) -> Array:
        """Positions and padding may differ between healthy runs, so what follows them is compared where they do not."""
        here, there = (np.concatenate([stretch.tokens for stretch in reading.stretches]) for reading in (ours, theirs))
        common: Array = np.intersect1d(here, there)
        common = common[common != NONE]
        target, golden = self._sides
        same_place = target.column[common] == golden.column[common]
        if is_positional or ours.is_shared or theirs.is_shared:
            known = (target.given[common] != NONE) & (golden.given[common] != NONE)
            common = common[np.where(known, target.given[common] == golden.given[common], same_place)]
        elif self._spans_tokens(ours, 0) or self._spans_tokens(theirs, 1):
            common = common[same_place]
        return common

    def _spans_tokens(self, reading: AxisReading, which: int) -> bool:
        """Whether a row has an element for each token of the batch's row, as attention scores and token losses do."""
        side = self._sides[which]
        grids = list(side.grids.values())
        for stretch in reading.stretches:
            shape, tokens = stretch.pieces[0].shape, stretch.tokens[stretch.tokens != NONE]
            length = grids[side.batch[tokens[0]]].shape[1] if len(tokens) else 0
            if length > 1 and (
                (len(shape) > 3 and shape[-1] == length) or (reading.is_loose and 0 <= length - shape[-1] < 2)
            ):
                return True
        return False

    def _pair(self, sides: tuple[AxisReading, AxisReading], found: tuple[Split, Split], common: Array) -> Pair:
        rows = np.full(self.tokens.count + 1, NONE)  # the extra last element makes `rows[NONE]` give NONE
        rows[common] = np.arange(len(common))
        width = sum(found[0].sizes)
        is_joined = any(len(reading.sizes) > 1 for reading in found) or any(
            side.stretches[0].pieces[0].parts for side in sides
        )
        assemblies = []
        for reading, split in zip(sides, found):
            slots = []
            for number, (pieces, taken, tokens) in enumerate(reading.stretches):
                if (wanted := rows[tokens] != NONE).any():
                    for piece, column in zip(pieces, split.offsets):
                        share = Share(piece, reading.axes, taken[wanted], rows[tokens[wanted]], column)
                        slots.append(((number, column), share))
            unordered = is_joined and width in self.interleaved
            assemblies.append(Assembly((len(common), width), len(common), versions_of(slots), is_unordered=unordered))
        return Pair.alike(assemblies[0], assemblies[1], common)

    def _as_they_are(self, ours: Pieces, theirs: Pieces) -> Pair | None:
        """A tensor without an axis of tokens, such as a loss, is comparable if each run has all tokens in one batch."""
        if any(len(run.batches) > 1 for run in self.runs):
            return None
        sides = [pieces for side in (ours, theirs) for pieces in side.values()]
        first = sides[0][0]
        if any(piece.shape != first.shape for pieces in sides for piece in pieces):
            return None
        if not self.tokens.is_identity and (first.size > 1 or any(side.leftovers.missing for side in self._sides)):
            return None
        axes = tuple(range(min(piece.row_axes for pieces in sides for piece in pieces)))
        rows = np.arange(math.prod(first.shape[: len(axes)]))
        whole = Assembly(first.shape, len(rows), [])
        target, golden = (
            replace(whole, versions=[[Share(piece, axes, rows, rows)] for piece in side]) for side in sides
        )
        return Pair.alike(target, golden)


def _without_empty_batches(tensor: Pieces) -> Pieces:
    """A batch that holds only the beginning of a prompt has no logits."""
    return {batch: pieces for batch, pieces in tensor.items() if any(piece.size for piece in pieces)}


def _splits(reading: AxisReading) -> list[Split]:
    """The ways to join the columns of the pieces that hold the same tokens. They must be the same in every batch."""
    widths = {tuple(_width(piece, reading) for piece in stretch.pieces) for stretch in reading.stretches}
    if len(widths) > 1:
        return []
    (sizes,) = widths
    classes = max((copy_classes(stretch.pieces) for stretch in reading.stretches), key=max)
    return splits(tuple(Coordinates(0, place) for place in range(len(sizes))), sizes, classes)


def _width(piece: Piece, reading: AxisReading) -> int:
    return piece.size // math.prod(piece.shape[axis] for axis in reading.axes)
