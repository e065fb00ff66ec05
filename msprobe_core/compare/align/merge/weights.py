"""Assemble a weight from its shards. The weight decides the layout, and its gradient and update are held to that."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from msprobe_core.compare.align.match.row_order import SAME_WEIGHTS, row_order
from msprobe_core.compare.align.match.shards import Placement, common_split, placement_of, splits
from msprobe_core.compare.align.merge.assembly import Assembly, Pair, Share, relative_error, versions_of
from msprobe_core.compare.align.merge.shard_order import has_misordered_shards
from msprobe_core.compare.align.structure.pieces import Piece, copy_classes
from msprobe_core.compare.align.structure.run import Run
from msprobe_core.numerics.dtypes import Array
from msprobe_core.numerics.row_sketch import RowSketch

_REORDERED = 0.3  # the least error of a weight in another order: a twentieth of its rows exchanged

Sections = dict[str, list[Piece]]
"""The pieces of a weight, and of what has its layout. The weight comes first."""


@dataclass(frozen=True)
class WeightLayout:
    shape: tuple[int, ...]
    offsets: tuple[dict[int, tuple[int, ...]], ...]
    """For each run, by rank: where the tensor that the rank sees begins."""
    is_flat: bool = False
    """Whether the pieces are taken as stretches of the flattened weight."""
    order: Array | None = None
    """The golden row of each of the target's rows, if a fused projection has them in another order."""
    is_unordered: bool = False
    """Whether the columns are in an order that sketches cannot follow."""
    keeps_rows: bool = False
    """Whether the rows are in order even so."""

    @property
    def is_rearranged(self) -> bool:
        return self.order is not None or self.is_unordered

    def pair(self, ours: list[Piece], theirs: list[Piece], added: tuple[Run, Run] | None = None) -> Pair | None:
        """None if the pieces lack a sketch or do not fill the weight.

        Given the runs as `added`, the pieces are what the backward passes of all batches gave, and are added up.
        """
        placed = [list(self._placed(*side)) for side in zip((ours, theirs), self.offsets, added or (None, None))]
        every = [item for side in placed for item in side]
        if not all(placed) or min(piece.row_axes for piece, _ in every) < 0:
            return None
        cut = [axis for piece, _ in every for axis, size in enumerate(self._shape(piece)) if size != self.shape[axis]]
        axes = min(max([1, *cut]), len(self.shape) - 1, *(piece.row_axes for piece, _ in every))
        axes = max(axes, 0)
        is_coarse = max(cut, default=0) > axes or (self.order is not None and axes != 1)
        unordered = self.is_unordered or is_coarse
        axes *= not unordered or (self.keeps_rows and not is_coarse)
        target, golden = (self._assembly(side, axes, unordered) for side in placed)
        if target is None or golden is None:
            return None
        if self.order is not None and not unordered:
            versions = [
                [share._replace(rows=self.order[share.rows]) for share in version] for version in target.versions
            ]
            target = replace(target, versions=versions)
        return Pair.alike(target, golden)

    def _shape(self, piece: Piece) -> tuple[int, ...]:
        return (piece.size,) if self.is_flat else piece.shape

    def _placed(
        self, pieces: list[Piece], offsets: dict[int, tuple[int, ...]], run: Run | None
    ) -> Iterator[tuple[Piece, Placement]]:
        earlier: Counter[int] = Counter()
        for piece in (piece for piece in pieces if piece.size and piece.rank in offsets):
            own = Placement((piece.size,), (0,)) if self.is_flat else placement_of(piece)
            batch = () if run is None else (run.coordinates[piece.rank].replica, earlier[piece.rank])
            where = tuple(a + b for a, b in zip(own.offsets, offsets[piece.rank]))
            yield piece, own._replace(offsets=where, term=(*own.term, *batch))
            earlier[piece.rank] += 1

    def _assembly(self, placed: list[tuple[Piece, Placement]], axes: int, unordered: bool) -> Assembly | None:
        numbers = np.arange(math.prod(self.shape[:axes])).reshape(self.shape[:axes])
        slots = []
        for piece, place in placed:
            window = tuple(slice(at, at + size) for at, size in zip(place.offsets[:axes], self._shape(piece)))
            rows = np.ravel(numbers[window])
            column = 0 if unordered else sum(place.offsets[axes : axes + 1]) * math.prod(self.shape[axes + 1 :])
            share = Share(piece, tuple(range(axes)), np.arange(len(rows)), rows, column, place.factor)
            slots.append(((place.offsets, place.term), share))
        if sum({place.offsets: piece.size for piece, place in placed}.values()) != math.prod(self.shape):
            return None
        has_terms = len({slot for slot, _ in slots}) > len({place.offsets for _, place in placed})
        return Assembly(self.shape, numbers.size, versions_of(slots), has_terms=has_terms, is_unordered=unordered)


def lay_out(runs: tuple[Run, Run], sides: tuple[Sections, Sections], is_fused: bool) -> WeightLayout | None:
    """None if no way to put the pieces side by side gives both runs the same shape."""
    ours, theirs = (next(iter(side.values())) for side in sides)
    if min(piece.row_axes for piece in ours + theirs) < 0:
        return None
    layout = _by_shapes(runs, sides, is_flat=False) or _by_shapes(runs, sides, is_flat=True)
    if layout is None or (pair := layout.pair(ours, theirs)) is None:
        return None
    is_whole = all(len(side.versions[0]) == 1 for side in (pair.target, pair.golden))
    if is_whole and not is_fused and not layout.is_flat:
        return layout
    target, golden = pair.sketches()
    if relative_error(target, golden) < _REORDERED or has_misordered_shards(pair):
        return layout
    if _hold_the_same(target, golden):
        return replace(layout, is_unordered=True, keeps_rows=True)
    has_rows = len(layout.shape) > 1 and target.rows == layout.shape[0] and not pair.target.is_folded
    order = row_order(target, golden) if has_rows else None
    if order is not None:
        return replace(layout, order=order) if np.any(np.diff(order) != 1) else layout
    return replace(layout, is_unordered=_hold_the_same(target.flattened(), golden.flattened()))


def _by_shapes(runs: tuple[Run, Run], sides: tuple[Sections, Sections], is_flat: bool) -> WeightLayout | None:
    held = [next(iter(side.values())) for side in sides]
    shapes = [[(piece.size,) if is_flat else placement_of(piece).whole for piece in pieces] for pieces in held]
    every = {shape for side in shapes for shape in side}
    axes = [axis for axis, sizes in enumerate(zip(*every)) if len(set(sizes)) > 1] or [0]
    if len(axes) > 1 or len({len(shape) for shape in every}) > 1 or () in every:
        return None
    axis, template = axes[0], shapes[0][0]
    options = [
        splits(
            tuple(run.coordinates[piece.rank] for piece in pieces),
            tuple(shape[axis] for shape in sizes),
            _classes(side, is_flat),
        )
        for run, side, pieces, sizes in zip(runs, sides, held, shapes)
    ]
    if (found := common_split(*options)) is None:
        return None
    offsets = tuple(
        {
            piece.rank: tuple(offset if other == axis else 0 for other in range(len(template)))
            for piece, offset in zip(pieces, split.offsets)
        }
        for pieces, split in zip(held, found)
    )
    return WeightLayout((*template[:axis], sum(found[0].sizes), *template[axis + 1 :]), offsets, is_flat)


def _classes(sections: Sections, is_flat: bool) -> tuple[int, ...]:
    """Shards of a constant, such as a fresh bias, are told apart by their gradients."""
    weights = next(iter(sections.values()))
    if weights[0].tensor.placements and not is_flat:
        return (0,) * len(weights)
    gradients = sections.get("gradients", [])
    return copy_classes(gradients if is_constant(weights) and len(gradients) == len(weights) else weights)


def is_constant(pieces: list[Piece]) -> bool:
    tensors = [part.tensor for piece in pieces for part in piece.parts or [piece]]
    return all(tensor.max is not None and tensor.max == tensor.min for tensor in tensors)


def _hold_the_same(ours: RowSketch, theirs: RowSketch) -> bool:
    """Whether each row has the same elements in some order, as far as its sum and its norm tell."""
    apart = max(np.linalg.norm(ours.norms - theirs.norms), np.linalg.norm(ours.sums - theirs.sums))
    return bool(apart <= SAME_WEIGHTS * theirs.norm)
