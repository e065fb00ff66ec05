"""A stored weight as boxes of elements in files, so that joining and transposing it read nothing."""

from __future__ import annotations

import math
import mmap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from msprobe_core.numerics.dtypes import Array

Index = tuple[int, ...]
_BLOCK = 1 << 22  # elements that are mapped at a time


@dataclass(frozen=True)
class Piece:
    """Part of a weight. `position` and `strides` are in bytes, and `corner` is the index of its first element."""

    file: Path
    position: int
    dtype: np.dtype[Any]
    shape: Index
    strides: Index
    corner: Index

    @property
    def span(self) -> int:
        return sum((size - 1) * step for size, step in zip(self.shape, self.strides)) + self.dtype.itemsize

    def within(self, corner: Index, shape: Index) -> Piece | None:
        """Its part inside a box."""
        low = tuple(map(max, corner, self.corner))
        ends = (map(sum, zip(corner, shape)), map(sum, zip(self.corner, self.shape)))
        sizes = tuple(min(one, other) - start for one, other, start in zip(*ends, low))
        skipped = sum((new - old) * step for new, old, step in zip(low, self.corner, self.strides))
        return replace(self, position=self.position + skipped, shape=sizes, corner=low) if min(sizes) > 0 else None

    def blocks(self) -> Iterator[Piece]:
        """Parts of bounded size that are each contiguous in the file, as far as the piece is."""
        if math.prod(self.shape) <= _BLOCK:
            yield self
            return
        axis = max((axis for axis, size in enumerate(self.shape) if size > 1), key=lambda axis: self.strides[axis])
        step = max(1, _BLOCK * self.shape[axis] // math.prod(self.shape))
        for start in range(self.corner[axis], self.corner[axis] + self.shape[axis], step):
            if part := self.within(_with(self.corner, axis, start), _with(self.shape, axis, step)):
                yield from part.blocks()

    def array(self) -> Array:
        """A new mapping, whose pages are given back with the array."""
        slack = self.position % mmap.ALLOCATIONGRANULARITY
        with self.file.open("rb") as file:
            mapped = mmap.mmap(file.fileno(), slack + self.span, access=mmap.ACCESS_READ, offset=self.position - slack)
        return np.require(np.ndarray(self.shape, self.dtype, mapped, slack, self.strides), requirements="A")


@dataclass(frozen=True)
class Weight:
    """Its pieces cover it once. A scalar has the shape (1,)."""

    shape: Index
    dtype: np.dtype[Any]
    pieces: tuple[Piece, ...]
    replicas: tuple[Weight, ...] = ()
    """What other shards hold in its place, which should be equal to it."""

    @classmethod
    def stored(cls, file: Path, position: int, dtype: np.dtype[Any], shape: Index, strides: Index = ()) -> Weight:
        """`strides` are in elements, and row-major by default. Raises ValueError if the file is too short."""
        shape = tuple(shape) or (1,)
        strides = strides or tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        piece = Piece(file, position, dtype, shape, tuple(step * dtype.itemsize for step in strides), (0,) * len(shape))
        if min(position, *shape, *strides) < 0 or len(shape) != len(strides):
            raise ValueError("a tensor has a negative size or stride")
        if all(shape) and position + piece.span > file.stat().st_size:
            raise ValueError("it ends before its last tensor")
        return cls(shape, dtype, (piece,) * all(shape))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def blocks(self) -> Iterator[Piece]:
        return (block for piece in self.pieces for block in piece.blocks())

    def moved(self, offset: Sequence[int]) -> tuple[Piece, ...]:
        return tuple(replace(piece, corner=tuple(map(sum, zip(piece.corner, offset)))) for piece in self.pieces)

    def box(self, corner: Index, shape: Index) -> Weight:
        inside = Weight(shape, self.dtype, tuple(filter(None, (piece.within(corner, shape) for piece in self.pieces))))
        return replace(inside, pieces=inside.moved([-start for start in corner]))

    def narrow(self, axis: int, start: int, size: int) -> Weight:
        return self.box(_with((0,) * len(self.shape), axis, start), _with(self.shape, axis, size))

    def with_axes(self, axes: Sequence[int]) -> Weight:
        """These axes in this order. Any that is left out has length 1."""

        def chosen(index: Index) -> Index:
            return tuple(index[axis] for axis in axes)

        pieces = (
            replace(piece, shape=chosen(piece.shape), strides=chosen(piece.strides), corner=chosen(piece.corner))
            for piece in self.pieces
        )
        return Weight(chosen(self.shape), self.dtype, tuple(pieces))

    def squeezed(self) -> Weight:
        return self.with_axes([axis for axis, size in enumerate(self.shape) if size != 1] or [0])

    def reshaped(self, shape: Index) -> Weight | None:
        """None unless it is one row-major piece."""
        if len(self.pieces) != 1 or not self.pieces[0].array().flags.c_contiguous:
            return None
        return Weight.stored(self.pieces[0].file, self.pieces[0].position, self.dtype, shape)


def concatenate(parts: Sequence[Weight], axis: int) -> Weight:
    if len({(part.dtype, _with(part.shape, axis, 0)) for part in parts}) > 1:
        raise ValueError("the shards of a tensor differ in shape or dtype")
    pieces: list[Piece] = []
    length = 0
    for part in parts:
        pieces += part.moved(_with((0,) * len(part.shape), axis, length))
        length += part.shape[axis]
    return Weight(_with(parts[0].shape, axis, length), parts[0].dtype, tuple(pieces))


def paired_blocks(first: Weight, second: Weight) -> Iterator[tuple[Piece, Piece]]:
    """The same elements of two weights of one shape, a block at a time."""
    for block in first.blocks():
        for theirs in filter(None, (piece.within(block.corner, block.shape) for piece in second.pieces)):
            ours = block.within(theirs.corner, theirs.shape)
            assert ours is not None
            yield ours, theirs


def _with(index: Index, axis: int, value: int) -> Index:
    return (*index[:axis], value, *index[axis + 1 :])
