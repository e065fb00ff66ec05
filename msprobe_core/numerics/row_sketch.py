"""Row sketches: the norm, the sum and two Fourier coefficients of each row of a tensor.

All but the norm is linear, and a shift along a row only turns a coefficient's phase. So a reader who never saw the
values can pick rows, join column shards and add partial sums, and estimate how far the result is from another tensor.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, reduce
from typing import Any

import numpy as np

from msprobe_core.numerics.dtypes import Array
from msprobe_core.numerics.row_format import STORED_ROW, RowSums, leading_shape, sketch_width, waves_at
from msprobe_core.numerics.summary import summarise_with_sketch

__all__ = ["RESOLUTION", "RowSketch", "leading_shape"]

RESOLUTION = 1e-6
"""How far apart two sketches of one row can seem, as a share of its norm. Over many rows it is about 1e-7."""


@dataclass(frozen=True, eq=False)
class RowSketch:
    """Each array begins with the axes that number the rows. Fills, NaN and Inf count as 0."""

    width: int
    norms: Array
    sums: Array
    waves: Array
    """Two complex numbers for each row."""
    exact_norms: bool = True
    """False once sketches have been added, when the norms are estimates."""

    __array_ufunc__ = None

    @classmethod
    def of(cls, array: Array) -> RowSketch:
        """Raises ValueError for an array that is empty or complex, or whose rows' norms overflow."""
        return cls.from_stored(stored_sketch(array), array.shape)

    @classmethod
    def from_stored(cls, stored: bytes | memoryview, shape: Sequence[int], stacked: Sequence[int] = ()) -> RowSketch:
        """From the stored rows of a tensor of `shape`, or of several along the axes `stacked`.

        Raises ValueError if the rows are not as many as that.
        """
        rows = np.frombuffer(stored, STORED_ROW).reshape((*stacked, *leading_shape(shape)))
        norms = np.array(rows["norm"])
        linear = rows["shares"].astype(np.float64) * norms[..., None]
        return cls(sketch_width(shape), norms, linear[..., 4], linear[..., :4].copy().view(np.complex128))

    @classmethod
    def concatenate(cls, sketches: Sequence[RowSketch], axis: int = 0) -> RowSketch:
        """The rows of all, along one of the leading axes."""
        axis = range(len(sketches[0].shape))[axis]
        norms, sums, waves = (
            np.concatenate(arrays, axis) for arrays in zip(*((s.norms, s.sums, s.waves) for s in sketches))
        )
        return cls(_common_width(*sketches), norms, sums, waves, all(sketch.exact_norms for sketch in sketches))

    @classmethod
    def side_by_side(cls, shards: Sequence[RowSketch]) -> RowSketch:
        """Column shards joined, from left to right."""
        width, offset, placed = sum(shard.width for shard in shards), 0, []
        for shard in shards:
            placed.append(shard.placed(offset, width))
            offset += shard.width
        norms = np.asarray(reduce(np.hypot, (shard.norms for shard in shards)))
        exact = all(shard.exact_norms for shard in shards)
        return replace(reduce(cls.__add__, placed), norms=norms, exact_norms=exact)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.norms.shape

    @property
    def rows(self) -> int:
        return self.norms.size

    @property
    def squared_norms(self) -> Array:
        return np.asarray(self.norms**2)

    @property
    def norm(self) -> float:
        """That of the whole tensor."""
        return float(np.hypot.reduce(self.norms, axis=None, initial=0))

    @property
    def features(self) -> Array:
        """Five real numbers for each row. The Euclidean distance between two rows' estimates that between the rows."""
        waves = self.waves / math.sqrt(2)
        return np.concatenate([waves.real, waves.imag, self.sums[..., None] / math.sqrt(self.width)], axis=-1)

    def distances(self, other: RowSketch) -> Array:
        """An estimate of each row's distance from its counterpart."""
        distances = (self - other).norms
        if self.exact_norms and other.exact_norms:
            return np.asarray(np.maximum(distances, abs(self.norms - other.norms)))
        return distances

    def squared_distances(self, other: RowSketch) -> Array:
        return np.asarray(self.distances(other) ** 2)

    def distance(self, other: RowSketch) -> float:
        """An estimate of ‖self - other‖."""
        return float(np.hypot.reduce(self.distances(other), axis=None, initial=0))

    def __getitem__(self, index: Any) -> RowSketch:
        return self._arranged(lambda array: array[index])

    def reshape(self, *shape: int) -> RowSketch:
        return self._arranged(lambda array: array.reshape(shape))

    def transpose(self, *axes: int) -> RowSketch:
        return self._arranged(lambda array: array.transpose(*axes))

    def placed(self, offset: int, width: int) -> RowSketch:
        """These columns from `offset` on, in rows of `width` that are otherwise 0."""
        if not 0 <= offset <= width - self.width:
            raise ValueError(f"{self.width} columns from {offset} on do not fit in {width}")
        return replace(self, width=width, waves=self.waves * waves_at(offset))

    def merged(self, axes: int = 1) -> RowSketch:
        """With the last `axes` leading axes joined into the rows, as reshaping the tensor would."""
        if not 0 <= axes <= len(self.shape):
            raise ValueError(f"rows of shape {self.shape} have no {axes} axes to merge")
        kept = len(self.shape) - axes
        count = math.prod(self.shape[kept:])
        shape = (*self.shape[:kept], count)
        waves = (self.waves.reshape(*shape, 2) * _waves_of_rows(count, self.width)).sum(-2)
        norms = np.asarray(np.hypot.reduce(self.norms.reshape(shape), axis=-1))
        sums = np.asarray(self.sums.reshape(shape).sum(-1))
        return RowSketch(count * self.width, norms, sums, waves, self.exact_norms)

    def flattened(self) -> RowSketch:
        """The whole tensor as one row."""
        return self.merged(len(self.shape))

    def in_first_row(self, shape: Sequence[int]) -> RowSketch:
        """Rows of `shape` that flatten as these do: the first stands for them all, and the others are 0."""
        whole, rows = self.flattened(), math.prod(shape)
        norms, sums, waves = np.zeros(rows), np.zeros(rows), np.zeros((rows, 2), complex)
        norms[0], sums[0], waves[0] = whole.norms, whole.sums, whole.waves
        return RowSketch(whole.width // rows, norms, sums, waves, self.exact_norms).reshape(*shape)

    def without_waves(self) -> RowSketch:
        """Only each row's norm and sum, which no order of the columns changes."""
        return replace(self, waves=np.zeros_like(self.waves))

    def stored(self) -> bytes | None:
        """As `from_stored` takes it; None if a sum has overflowed."""
        sums = RowSums(self.rows * self.width, self.width)
        waves = np.ascontiguousarray(self.waves.reshape(-1, 2)).view(np.float64)
        sums.add(0, self.norms.ravel(), np.column_stack([waves, self.sums.ravel()]))
        return sums.stored()

    def alike(self, other: RowSketch) -> tuple[RowSketch, RowSketch]:
        """Both, with the narrower merged until they are of one width. Raises ValueError if they never are."""
        if self.width == other.width:
            return self, other
        return self.merged().alike(other) if self.width < other.width else self.alike(other.merged())

    def __add__(self, other: RowSketch) -> RowSketch:
        return _estimated(_common_width(self, other), self.sums + other.sums, self.waves + other.waves)

    def __sub__(self, other: RowSketch) -> RowSketch:
        return _estimated(_common_width(self, other), self.sums - other.sums, self.waves - other.waves)

    def __mul__(self, factor: float | Array) -> RowSketch:
        """By a number, or by one for each row."""
        factors = np.asarray(factor, np.float64)
        norms, sums = np.asarray(self.norms * abs(factors)), np.asarray(self.sums * factors)
        return replace(self, norms=norms, sums=sums, waves=self.waves * factors[..., None])

    __rmul__ = __mul__

    def sum(self, axis: int) -> RowSketch:
        """The rows added up along one of the leading axes."""
        axis = range(len(self.shape))[axis]
        return _estimated(self.width, self.sums.sum(axis), self.waves.sum(axis))

    def _arranged(self, arrange: Callable[[Array], Any]) -> RowSketch:
        waves = np.stack([arrange(self.waves[..., which]) for which in range(2)], axis=-1)
        return replace(self, norms=np.asarray(arrange(self.norms)), sums=np.asarray(arrange(self.sums)), waves=waves)


def stored_sketch(array: Array) -> bytes:
    """Raises ValueError as `RowSketch.of` does."""
    stored = summarise_with_sketch(array, sketch_width(array.shape)).sketch if array.size else None
    if stored is None:
        raise ValueError(f"this {array.dtype} array of shape {array.shape} has no row sketch")
    return stored


@lru_cache(maxsize=2)
def _waves_of_rows(count: int, width: int) -> Array:
    """Where each row begins once they are joined. A vocabulary's table is joined as often as it is recorded."""
    return waves_at(np.arange(count) * width)


def _estimated(width: int, sums: Array, waves: Array) -> RowSketch:
    """The sum catches a common offset, which the waves average away."""
    by_waves = np.hypot(abs(waves[..., 0]), abs(waves[..., 1])) / math.sqrt(2)
    norms = np.maximum(by_waves, abs(sums) / math.sqrt(width))
    return RowSketch(width, np.asarray(norms), np.asarray(sums), waves, exact_norms=False)


def _common_width(*sketches: RowSketch) -> int:
    widths = {sketch.width for sketch in sketches}
    if len(widths) > 1:
        raise ValueError(f"the rows have different widths: {sorted(widths)}")
    return widths.pop()
