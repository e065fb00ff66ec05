"""A matrix reduced to the cells of a heat map, each of which stands for the worst element of a block."""

import msgspec
import numpy as np

from msprobe_core.numerics.dtypes import Array

LARGE, SMALL = (32, 64), (16, 32)
"""The most rows and columns of a map on a card, and of one among a call's details."""


class Blocks(msgspec.Struct):
    rows: list[int]
    columns: list[int]
    """The edges of the blocks, from 0 to the matrix's size."""
    at: list[int]
    """For each block, row by row, the flat index of its worst element; -1 if it has none."""


class BlockScan:
    """Is given the matrix whole or in tiles. A negative element is absent."""

    def __init__(self, shape: tuple[int, ...], most: tuple[int, int] = LARGE) -> None:
        counts = list(map(min, shape, most))
        self._rows, self._columns = (np.arange(count + 1) * size // count for size, count in zip(shape, counts))
        self._worst = np.full(counts, -1.0)
        self._at = np.full(counts, -1)

    def add(self, tile: Array, top: int = 0, left: int = 0) -> "BlockScan":
        down, row_starts = _crossed(self._rows, top, tile.shape[0])
        across, column_starts = _crossed(self._columns, left, tile.shape[1])
        worst, rows = _worst_between(np.maximum.reduceat(tile, column_starts, axis=1), row_starts)
        # Only the worst row of each block is searched for the column.
        widths = np.diff(column_starts, append=tile.shape[1])
        _, columns = _worst_between(np.take_along_axis(tile, rows.repeat(widths, axis=1), 0).T, column_starts)
        is_worse = worst > self._worst[down, across]
        self._worst[down, across][is_worse] = worst[is_worse]
        self._at[down, across][is_worse] = ((top + rows) * self._columns[-1] + left + columns.T)[is_worse]
        return self

    def blocks(self) -> Blocks:
        return Blocks(self._rows.tolist(), self._columns.tolist(), self._at.ravel().tolist())


def blocks_of(matrix: Array, most: tuple[int, int] = LARGE) -> Blocks:
    rows, columns = matrix.shape
    if rows > most[0] or columns > most[1]:
        return BlockScan(matrix.shape, most).add(matrix).blocks()
    at = np.where(matrix.ravel() > -1, np.arange(matrix.size), -1)
    return Blocks(list(range(rows + 1)), list(range(columns + 1)), at.tolist())


def _crossed(edges: Array, start: int, size: int) -> tuple[slice, Array]:
    """The blocks that a stretch of an axis crosses, and where each begins within that stretch."""
    blocks = slice(edges.searchsorted(start, "right") - 1, edges.searchsorted(start + size))
    return blocks, np.maximum(edges[blocks] - start, 0)


def _worst_between(values: Array, starts: Array) -> tuple[Array, Array]:
    """For each band of rows and each column, the largest value and the first row that has it."""
    worst = np.maximum.reduceat(values, starts)
    is_worst = values == worst.repeat(np.diff(starts, append=len(values)), axis=0)
    return worst, np.minimum.reduceat(np.where(is_worst, np.arange(len(values))[:, None], len(values)), starts)
