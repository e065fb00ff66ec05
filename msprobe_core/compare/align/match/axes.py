"""Which axes of an activation number the tokens, judged by its shape in every batch."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from msprobe_core.compare.align.match.sequences import Arrangement
from msprobe_core.compare.align.match.streams import NONE
from msprobe_core.compare.align.structure.batches import Batch
from msprobe_core.compare.align.structure.pieces import Piece
from msprobe_core.compare.align.structure.run import Pieces, Run
from msprobe_core.numerics.dtypes import Array

BATCH_FIRST, SEQUENCE_FIRST, HEADS_BETWEEN, FLAT = (0, 1), (1, 0), (0, 2), (0,)


class Stretch(NamedTuple):
    """The pieces that hold the same tokens, and which of their rows those are."""

    pieces: list[Piece]
    rows: Array
    tokens: Array


class AxisReading(NamedTuple):
    axes: tuple[int, ...]
    stretches: list[Stretch]
    is_loose: bool = False
    """Whether a piece has fewer rows than tokens: the last tokens, one for each sequence, or one row for all."""
    is_shared: bool = False
    """Whether the rows of a batch share one row of the tensor."""
    is_divided: bool = False
    """Whether the ranks that work on one batch divide its tokens."""
    is_tail: bool = False
    """Whether it is taken for several last tokens. It may as well have other tokens, such as a decoder's."""


def is_sequence_first(run: Run, arrangement: Arrangement) -> bool:
    """What most of the run's activations show. It decides for those whose shape fits both ways."""
    votes = 0
    for pieces in (pieces for module in run.walk() for pieces in module.tensors.values()):
        batch, (piece, *_) = next(iter(pieces.items()))
        grid = arrangement.grids[batch].shape
        votes += (piece.shape[:2] == grid[::-1]) - (piece.shape[:2] == grid)
    return votes > 0


def readings(pieces: Pieces, arrangement: Arrangement, sequence_first: bool) -> Iterator[AxisReading]:
    """Every way that fits all pieces, the likeliest first."""
    orders = (SEQUENCE_FIRST, BATCH_FIRST) if sequence_first else (BATCH_FIRST, SEQUENCE_FIRST)
    later = []
    for axes in (*orders, HEADS_BETWEEN, FLAT):
        found = [_read(held, batch, axes, arrangement, sequence_first) for batch, held in pieces.items()]
        if len(fitting := [reading for reading in found if reading is not None]) == len(found):
            _, stretches, *flags = zip(*fitting)
            reading = AxisReading(axes, [stretch for some in stretches for stretch in some], *map(any, flags))
            if reading.is_loose:
                later.append(reading)
            else:
                yield reading
    yield from later


def _read(
    held: list[Piece], batch: Batch, axes: tuple[int, ...], arrangement: Arrangement, sequence_first: bool
) -> AxisReading | None:
    if any(piece.row_axes <= max(axes) for piece in held):
        return None
    grid = arrangement.grids[batch]
    if axes == FLAT:
        grid = (grid.T if sequence_first else grid).ravel()
    shapes = [tuple(piece.shape[axis] for axis in axes) for piece in held]
    for axis in reversed(range(len(axes))):
        sizes = [shape[axis] for shape in shapes]
        rest = {(*shape[:axis], grid.shape[axis], *shape[axis + 1 :]) for shape in shapes}
        if len(held) > 1 and sum(sizes) == grid.shape[axis] and rest == {grid.shape}:
            slices = np.split(grid, np.cumsum(sizes)[:-1], axis)
            return AxisReading(axes, [_stretch([piece], part) for piece, part in zip(held, slices)], is_divided=True)
    if len(set(shapes)) > 1:
        return None
    if shapes[0] == grid.shape:
        return AxisReading(axes, [_stretch(held, grid)])
    return _read_some(held, batch, axes, arrangement, grid)


def _read_some(
    held: list[Piece], batch: Batch, axes: tuple[int, ...], arrangement: Arrangement, grid: Array
) -> AxisReading | None:
    """For pieces that have no row for some of the batch's places."""
    shape, chosen = tuple(held[0].shape[axis] for axis in axes), arrangement.chosen.get(batch)
    if chosen is not None and axes in (FLAT, BATCH_FIRST) and math.prod(held[0].shape[:-1]) == len(chosen):
        is_whole = len(axes) == len(held[0].shape) - 1
        return AxisReading(axes, [_stretch(held, chosen)], is_loose=True) if is_whole else None
    if axes == FLAT:
        unpadded, last = grid[grid != NONE], arrangement.ends[batch]
        rows = arrangement.grids[batch]
        last_in_row = rows[np.arange(len(rows)), -1 - np.argmax(rows[:, ::-1] != NONE, 1)]
        fitting = (tokens for tokens in (unpadded, last_in_row, last) if tokens.shape == shape)
        tokens = next(fitting, None)
        return None if tokens is None else AxisReading(axes, [_stretch(held, tokens)], is_loose=tokens is not unpadded)
    (rows_held, columns), (count, length) = shape, grid.shape
    if (rows_held, columns) == (1, length):
        return AxisReading(
            axes, [Stretch(held, np.tile(np.arange(length), count), grid.ravel())], is_loose=True, is_shared=True
        )
    if rows_held == count and 0 < columns < length and axes != HEADS_BETWEEN:
        return AxisReading(axes, [_stretch(held, grid[:, -columns:])], is_loose=True, is_tail=columns > 1)
    return None


def _stretch(pieces: list[Piece], tokens: Array) -> Stretch:
    return Stretch(pieces, np.arange(tokens.size), tokens.ravel())
