"""A stored weight as boxes of elements in files, so that joining and transposing it read nothing."""

from __future__ import annotations

import math
import mmap
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from msprobe_core.numerics.dtypes import Array

Index = tuple[int, ...]
_BLOCK = 1 << 22  # elements that are mapped at a time


@dataclass(frozen=True)
class Computed(ABC):
    """Stands in for the file of a row-major weight whose values are not stored as they are."""

    row_bytes: int

    @abstractmethod
    def rows(self, start: int, count: int) -> Array: ...

    def read(self, position: int, length: int) -> Array:
        start, slack = divmod(position, self.row_bytes)
        rows = self.rows(start, math.ceil((slack + length) / self.row_bytes))
        return np.ascontiguousarray(rows).reshape(-1).view(np.uint8)[slack:]


@dataclass(frozen=True, eq=False)
class _InMemory(Computed):
    values: Array

    def rows(self, start: int, count: int) -> Array:
        return self.values[start : start + count]

    __eq__, __hash__ = object.__eq__, object.__hash__  # arrays have no single truth value


@dataclass(frozen=True)
class StoredPiece:
    """Part of a weight. `position` and `strides` are in bytes, and `corner` is the index of its first element."""

    source: Path | Computed
    position: int
    dtype: np.dtype[Any]
    shape: Index
    strides: Index
    corner: Index

    @property
    def span(self) -> int:
        return sum((size - 1) * step for size, step in zip(self.shape, self.strides)) + self.dtype.itemsize

    def within(self, corner: Index, shape: Index) -> StoredPiece | None:
        """Its part inside a box."""
        low = tuple(map(max, corner, self.corner))
        ends = (map(sum, zip(corner, shape)), map(sum, zip(self.corner, self.shape)))
        sizes = tuple(min(end, other) - start for end, other, start in zip(*ends, low))
        skipped = sum((new - old) * step for new, old, step in zip(low, self.corner, self.strides))
        return replace(self, position=self.position + skipped, shape=sizes, corner=low) if min(sizes) > 0 else None

    def blocks(self) -> Iterator[StoredPiece]:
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
        if isinstance(self.source, Computed):
            return np.ndarray(self.shape, self.dtype, self.source.read(self.position, self.span), 0, self.strides)
        slack = self.position % mmap.ALLOCATIONGRANULARITY
        with self.source.open("rb") as file:
            mapped = mmap.mmap(file.fileno(), slack + self.span, access=mmap.ACCESS_READ, offset=self.position - slack)
        return np.require(np.ndarray(self.shape, self.dtype, mapped, slack, self.strides), requirements="A")


@dataclass(frozen=True)
class StoredWeight:
    """Its pieces cover it once. A scalar has the shape (1,)."""

    shape: Index
    dtype: np.dtype[Any]
    pieces: tuple[StoredPiece, ...]
    replicas: tuple[StoredWeight, ...] = ()
    """What other shards hold in its place, which should be equal to it."""

    @classmethod
    def stored(
        cls, source: Path | Computed, position: int, dtype: np.dtype[Any], shape: Index, strides: Index = ()
    ) -> StoredWeight:
        """`strides` are in elements, and row-major by default. Raises ValueError if the file is too short."""
        shape = tuple(shape) or (1,)
        strides = strides or _row_major(shape)
        steps = tuple(step * dtype.itemsize for step in strides)
        piece = StoredPiece(source, position, dtype, shape, steps, (0,) * len(shape))
        if min(position, *shape, *strides) < 0 or len(shape) != len(strides):
            raise ValueError("a tensor has a negative size or stride")
        if all(shape) and isinstance(source, Path) and position + piece.span > source.stat().st_size:
            raise ValueError("it ends before its last tensor")
        return cls(shape, dtype, (piece,) if all(shape) else ())

    @classmethod
    def of(cls, array: Array) -> StoredWeight:
        array = np.atleast_1d(array.astype(array.dtype.newbyteorder("="), copy=False))
        return cls.stored(_InMemory(array[:1].nbytes, array), 0, array.dtype, array.shape)

    def array(self) -> Array:
        """A copy of all of it."""
        whole = np.empty(self.shape, self.dtype)
        for block in self.blocks():
            whole[tuple(slice(start, start + size) for start, size in zip(block.corner, block.shape))] = block.array()
        return whole

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def blocks(self) -> Iterator[StoredPiece]:
        return (block for piece in self.pieces for block in piece.blocks())

    def moved(self, offset: Sequence[int]) -> tuple[StoredPiece, ...]:
        return tuple(replace(piece, corner=tuple(map(sum, zip(piece.corner, offset)))) for piece in self.pieces)

    def box(self, corner: Index, shape: Index) -> StoredWeight:
        inside = StoredWeight(
            shape, self.dtype, tuple(filter(None, (piece.within(corner, shape) for piece in self.pieces)))
        )
        return replace(inside, pieces=inside.moved([-start for start in corner]))

    def narrow(self, axis: int, start: int, size: int) -> StoredWeight:
        return self.box(_with((0,) * len(self.shape), axis, start), _with(self.shape, axis, size))

    def with_axes(self, axes: Sequence[int]) -> StoredWeight:
        """These axes in this order. Any that is left out has length 1."""

        def chosen(index: Index) -> Index:
            return tuple(index[axis] for axis in axes)

        pieces = (
            replace(piece, shape=chosen(piece.shape), strides=chosen(piece.strides), corner=chosen(piece.corner))
            for piece in self.pieces
        )
        return StoredWeight(chosen(self.shape), self.dtype, tuple(pieces))

    def squeezed(self) -> StoredWeight:
        return self.with_axes([axis for axis, size in enumerate(self.shape) if size != 1] or [0])

    def reshaped(self, shape: Index) -> StoredWeight | None:
        """None unless each piece is a run of its elements in row-major order."""
        steps, runs = _row_major(self.shape), []
        for piece in self.pieces:
            length, axes = math.prod(piece.shape), zip(piece.shape, piece.strides, steps)
            is_in_order = all(size == 1 or stride == step * self.dtype.itemsize for size, stride, step in axes)
            if not is_in_order or piece.span != length * self.dtype.itemsize:
                return None
            start = sum(index * step for index, step in zip(piece.corner, steps))
            runs.append(replace(piece, shape=(length,), strides=(self.dtype.itemsize,), corner=(start,)))
        return StoredWeight((self.size,), self.dtype, tuple(runs)).unflattened(shape)

    def unflattened(self, shape: Index) -> StoredWeight:
        """A vector's elements in row-major order. A piece that ends within a row becomes several."""
        steps, pieces = _row_major(shape), []
        for run in self.pieces:
            (start,), (stride,) = run.corner, run.strides
            stop = start + run.shape[0]
            while start < stop:
                axis = next(axis for axis, step in enumerate(steps) if start % step == 0 and step <= stop - start)
                corner = tuple(start // step % size for step, size in zip(steps, shape))
                count = min((stop - start) // steps[axis], shape[axis] - corner[axis])
                position = run.position + (start - run.corner[0]) * stride
                sizes, strides = (*[1] * axis, count, *shape[axis + 1 :]), tuple(step * stride for step in steps)
                pieces.append(StoredPiece(run.source, position, self.dtype, sizes, strides, corner))
                start += count * steps[axis]
        return StoredWeight(shape, self.dtype, tuple(pieces))


def concatenate(parts: Sequence[StoredWeight], axis: int) -> StoredWeight:
    if len({(part.dtype, _with(part.shape, axis, 0)) for part in parts}) > 1:
        raise ValueError("the shards of a tensor differ in shape or dtype")
    pieces: list[StoredPiece] = []
    length = 0
    for part in parts:
        pieces += part.moved(_with((0,) * len(part.shape), axis, length))
        length += part.shape[axis]
    return StoredWeight(_with(parts[0].shape, axis, length), parts[0].dtype, tuple(pieces))


def paired_blocks(first: StoredWeight, second: StoredWeight) -> Iterator[tuple[StoredPiece, StoredPiece]]:
    """The same elements of two weights of one shape, a block at a time."""
    for block in first.blocks():
        for theirs in filter(None, (piece.within(block.corner, block.shape) for piece in second.pieces)):
            ours = block.within(theirs.corner, theirs.shape)
            assert ours is not None
            yield ours, theirs


def _row_major(shape: Index) -> Index:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def _with(index: Index, axis: int, value: int) -> Index:
    return (*index[:axis], value, *index[axis + 1 :])
