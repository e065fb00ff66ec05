"""A whole tensor as a recipe: which rows of which pieces go where. Sketches are read only while it is followed."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import NamedTuple

import numpy as np

from msprobe_core.compare.align.structure.pieces import Piece, are_copies
from msprobe_core.numerics.dtypes import Array
from msprobe_core.numerics.row_format import waves_at
from msprobe_core.numerics.row_sketch import RowSketch


class Share(NamedTuple):
    piece: Piece
    axes: tuple[int, ...]
    """Those that number the piece's rows."""
    taken: Array
    rows: Array
    """Where the rows that are taken go."""
    column: int = 0
    factor: float = 1.0


@dataclass(frozen=True)
class Assembly:
    shape: tuple[int, ...]
    rows: int
    versions: list[list[Share]]
    """Each fills the whole tensor. They are copies or partial sums."""
    chosen: int | None = 0
    """The copy that stands for all; None if the versions are added."""
    has_terms: bool = False
    """Whether shares of one version overlap, and are added."""
    is_unordered: bool = False
    """Whether the order of the columns is unknown, so that only each row's sum and norm count."""
    factors: Array | None = None
    """For each row."""
    is_folded: bool = False
    """Whether the first row stands for all, as a dump describes a vocabulary's table."""
    stand_in: RowSketch | None = None
    """For integers of which the dumps have only the numbers."""

    @property
    def width(self) -> int:
        return math.prod(self.shape) // self.rows

    @property
    def pieces(self) -> list[Piece]:
        """Those that `sketch` is made of."""
        versions = self.versions if self.chosen is None else [self.versions[self.chosen]]
        return [share.piece for version in versions for share in version]

    def takes_all(self, share: Share) -> bool:
        return len(share.taken) >= math.prod(share.piece.shape[axis] for axis in share.axes)

    @cached_property
    def sketch(self) -> RowSketch:
        if self.chosen is None:
            return reduce(RowSketch.__add__, map(self.join, self.versions))
        return self.join(self.versions[self.chosen])

    def join(self, shares: Iterable[Share]) -> RowSketch:
        if self.stand_in is not None:
            return self.stand_in
        norms, sums, waves = np.zeros(self.rows), np.zeros(self.rows), np.zeros((self.rows, 2), complex)
        for piece, axes, taken, rows, column, factor in shares:
            part = piece.rows(axes)
            norms[rows] = np.hypot(norms[rows], part.norms[taken] * factor)
            sums[rows] += part.sums[taken] * factor
            if not self.is_unordered:
                waves[rows] += part.waves[taken] * (waves_at(column) * factor if column else factor)
        whole = RowSketch(self.width, norms, sums, waves)
        whole = whole if self.factors is None else whole * self.factors
        whole = whole.in_first_row(whole.shape) if self.is_folded else whole
        return whole + whole * 0.0 if self.has_terms else whole  # adding two sketches recomputes the norms

    def distinct_versions(self) -> list[int]:
        """Of versions with equal bits, the first."""
        contents = [tuple(share.piece.content for share in version) for version in self.versions]
        return [contents.index(content) for content in dict.fromkeys(contents)]


def versions_of(slots: Iterable[tuple[Hashable, Share]]) -> list[list[Share]]:
    """The first share for each slot is one version, the second another. A slot with fewer lends its last."""
    by_slot: dict[Hashable, list[Share]] = defaultdict(list)
    for slot, share in slots:
        by_slot[slot].append(share)
    count = max(map(len, by_slot.values()))
    return [[shares[min(number, len(shares) - 1)] for shares in by_slot.values()] for number in range(count)]


class Pair(NamedTuple):
    """One tensor of both runs."""

    target: Assembly
    golden: Assembly
    tokens: Array | None = None
    """The token of each row, for an activation."""

    @classmethod
    def alike(cls, target: Assembly, golden: Assembly, tokens: Array | None = None) -> "Pair":
        """Both with no more detail than every piece has. Columns cannot be joined once rows have been folded."""
        shares = [share for side in (target, golden) for version in side.versions for share in version]
        is_folded = any(share.piece.is_folded for share in shares)
        is_unordered = target.is_unordered or any(
            share.piece.lacks_waves or (is_folded and share.axes and share.column) for share in shares
        )
        ours, theirs = (replace(side, is_folded=is_folded, is_unordered=is_unordered) for side in (target, golden))
        return cls(ours, theirs, tokens)

    def sketches(self) -> tuple[RowSketch, RowSketch]:
        ours, theirs = self.target.sketch, self.golden.sketch
        return _with_norms(ours, theirs), _with_norms(theirs, ours)

    @property
    def error(self) -> float:
        return relative_error(*self.sketches())

    def plus(self, which: int, term: "Pair") -> "Pair | None":
        """With another tensor added to the target's (0) or the golden one (1). None unless their rows are alike."""
        sides, added = list(self[:2]), term[:2][which]
        own = sides[which]
        if (own.shape, len(own.versions)) != (added.shape, len(added.versions)):
            return None
        versions = [first + second for first, second in zip(own.versions, added.versions)]
        sides[which] = replace(own, versions=versions, has_terms=True)
        return Pair(sides[0], sides[1], self.tokens)

    def settled(self, may_be_partial: bool) -> "Pair":
        """Decide what versions that differ are.

        They can be right only as partial sums. Where they are not that, the copy farthest from the other run stands
        for all, so that no rank's fault is hidden.
        """
        sides = self.target, self.golden
        if all(len(side.distinct_versions()) == 1 for side in sides):
            return self
        sketches = [{at: side.join(side.versions[at]) for at in side.distinct_versions()} for side in sides]
        are_added = [may_be_partial and _differ(list(found.values()), side) for side, found in zip(sides, sketches)]
        settled = [replace(side, chosen=None) if added else side for side, added in zip(sides, are_added)]
        noise = math.sqrt(max(side.pieces[0].roundoff for side in sides))
        for which, found in enumerate(sketches):
            errors = {at: relative_error(sketch, settled[1 - which].sketch) for at, sketch in found.items()}
            if (
                not are_added[which]
                or relative_error(settled[0].sketch, settled[1].sketch) > 2 * min(errors.values()) + noise
            ):
                settled[which] = replace(sides[which], chosen=max(errors, key=errors.__getitem__))
        return Pair(settled[0], settled[1], self.tokens)


def _differ(sketches: list[RowSketch], side: Assembly) -> bool:
    return not all(are_copies(sketches[0], other, side.pieces[0].roundoff) for other in sketches[1:])


def _with_norms(sketch: RowSketch, other: RowSketch) -> RowSketch:
    """The norms of added rows are rough. Those of the other run, scaled as the sketches' sizes are, serve better."""
    if sketch.exact_norms or not other.exact_norms:
        return sketch
    size, other_size = (float(np.linalg.norm(either.features)) for either in (sketch, other))
    return replace(sketch, norms=other.norms * size / other_size) if other_size else sketch


def relative_error(ours: RowSketch, theirs: RowSketch) -> float:
    return ours.distance(theirs) / (max(ours.norm, theirs.norm) or 1.0)
