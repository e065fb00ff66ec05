"""One rank's part of a tensor. Its row sketch stays on disk until it is asked for."""

import math
from collections.abc import Hashable, Sequence
from copy import copy
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from msgspec.structs import replace

from msprobe_core.dump.records import Call, Dump, Leaf, Tensor
from msprobe_core.errors import CannotAlign
from msprobe_core.numerics.dtypes import Array, canonical_dtype, is_float, roundoff
from msprobe_core.numerics.row_sketch import RowSketch, leading_shape


@dataclass(frozen=True, eq=False, slots=True)
class Piece:
    rank: int
    record: str
    tensor: Tensor
    files: Dump
    """The rank's dump without its records."""
    parts: "tuple[Piece, ...]" = ()
    """For separate projections that stand for a fused one."""
    joined_axis: int = 0

    _NO_CALL: ClassVar[Call] = Call.of("")

    @classmethod
    def joined(cls, parts: "Sequence[Piece]", axis: int) -> "Piece":
        """As if the parts had been concatenated, along the first axis or the last."""
        first = parts[0]
        if len(parts) == 1:
            return first
        shape = list(first.shape)
        shape[axis] = sum(part.shape[axis] for part in parts)
        norm = math.hypot(*(part.tensor.norm or 0 for part in parts))
        origin = "+".join(part.tensor.origin for part in parts)
        tensor = Tensor(first.tensor.type, first.tensor.dtype, tuple(shape), norm=norm, origin=origin)
        tensor = replace(tensor, requires_grad=first.tensor.requires_grad)
        return cls(first.rank, first.record, tensor, first.files, tuple(parts), axis)

    def unread(self, shape: tuple[int, ...]) -> "Piece":
        """A tensor of this shape of which no value is known."""
        return Piece(self.rank, self.record, Tensor(self.tensor.type, self.tensor.dtype, shape), self.files)

    @property
    def is_unread(self) -> bool:
        return any(part.tensor.norm is None for part in self.parts or [self])

    @property
    def shape(self) -> tuple[int, ...]:
        return self.tensor.shape

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_float(self) -> bool:
        return is_float(canonical_dtype(self.tensor.dtype))

    @property
    def roundoff(self) -> float:
        return roundoff(canonical_dtype(self.tensor.dtype))

    @property
    def value(self) -> Hashable:
        """Equal for the rows of one dump that hold the same tensor."""
        return id(self.files), self.tensor.origin or id(self)

    @property
    def content(self) -> Hashable:
        """Equal for tensors of equal bits, on any rank."""
        if self.parts:
            return tuple(part.content for part in self.parts)
        return self.size, repr((self.tensor.mean, self.tensor.norm)), self.tensor.fingerprint or self.tensor.tally

    @property
    def totals(self) -> tuple[int, float, float]:
        """The number of its elements, their sum and the sum of their squares."""
        return self.size, (self.tensor.mean or 0.0) * self.size, (self.tensor.norm or 0.0) ** 2

    @property
    def is_folded(self) -> bool:
        """Whether its sketch describes all its rows as one."""
        return any(part.tensor.folded is not None for part in self.parts or [self])

    @property
    def lacks_waves(self) -> bool:
        return any(part.tensor.row_sizes is not None for part in self.parts or [self])

    @property
    def is_numbered(self) -> bool:
        """Whether the dump has the numbers of its integers in place of their values."""
        return self.tensor.numbers is not None

    @property
    def row_axes(self) -> int:
        """How many of the leading axes its sketch keeps apart; -1 if there is no sketch."""
        if self.parts:
            return min(part.row_axes for part in self.parts)
        tensor = self.tensor
        if self.is_numbered:
            return len(self.shape)
        if self.size and tensor.folded is None and not self.files.has_sketch(self._leaf):
            return -1
        return len(leading_shape(self.shape) if self.is_float or tensor.values is None else self.shape)

    def values(self) -> Array | None:
        return self._opened().values(self._leaf)

    def numbers(self) -> Array | None:
        return self._opened().numbers(self._leaf)

    def tally(self) -> bytes | None:
        return self._opened().tally(self._leaf)

    def rows(self, axes: Sequence[int] = ()) -> RowSketch:
        """A row for each index of `axes`, in that order. The other axes make up the row."""
        sketch = self._sketch()
        others = [axis for axis in range(len(sketch.shape)) if axis not in axes]
        if [*axes, *others] != list(range(len(sketch.shape))):
            sketch = sketch.transpose(*axes, *others)
        sketch = sketch.merged(len(others)) if others else sketch
        return RowSketch(sketch.width, sketch.norms.ravel(), sketch.sums.ravel(), sketch.waves.reshape(-1, 2))

    def agrees_with(self, other: "Piece") -> bool:
        """Whether two ranks hold the same tensor, but for the order of their sums."""
        if self.size and (self.is_unread or other.is_unread):
            return self is other
        if self.shape != other.shape or not self.size or self.content == other.content:
            return self.shape == other.shape
        if self.is_numbered or other.is_numbered:
            return False
        norms = self.tensor.norm or 0.0, other.tensor.norm or 0.0
        if abs(norms[0] - norms[1]) > math.sqrt(self.roundoff) * max(norms):
            return False
        axes = range(self.row_axes)
        return are_copies(self.rows(axes), other.rows(axes), self.roundoff)

    @property
    def _leaf(self) -> Leaf:
        return Leaf(self._NO_CALL, "", "", self.tensor)

    def _opened(self) -> Dump:
        """A copy, which closes the file of sketches again: there may be more dumps than a process can hold open."""
        return copy(self.files)

    def _sketch(self) -> RowSketch:
        if self.parts:
            axes = self.row_axes
            sketches = [
                sketch.merged(len(sketch.shape) - axes)
                for sketch in (part._sketch() for part in self.parts if part.size)
            ]
            by_rows = axes and self.joined_axis == 0
            return RowSketch.concatenate(sketches) if by_rows else RowSketch.side_by_side(sketches)
        if not self.is_float and self.tensor.values is not None and (values := self.values()) is not None:
            numbers = values.astype(np.float64)
            return RowSketch(1, abs(numbers), numbers, numbers[..., None] * np.ones(2, complex))
        files = self._opened()
        if (sketch := files.folded_sketch(self._leaf) or files.sketch(self._leaf)) is None:
            raise CannotAlign(f"{self.files.folder} has no row sketch for {self.record}: record the run again")
        return sketch


def are_copies(sketch: RowSketch, other: RowSketch, unit_roundoff: float) -> bool:
    """Copies differ by a few roundings and shards by about their size. The limit lies halfway, on a log scale."""
    return sketch.distance(other) <= math.sqrt(unit_roundoff) * max(sketch.norm, other.norm)


def copy_classes(pieces: Sequence[Piece]) -> tuple[int, ...]:
    """A number for each piece, counting from 0. Copies have the same."""
    firsts: list[Piece] = []
    classes = []
    for piece in pieces:
        classes.append(next((number for number, first in enumerate(firsts) if piece.agrees_with(first)), len(firsts)))
        if classes[-1] == len(firsts):
            firsts.append(piece)
    return tuple(classes)
