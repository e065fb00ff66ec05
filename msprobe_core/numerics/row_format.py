"""What a row of a sketch is, which waves it is projected on, and how it is stored. All belong to the dump format."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from msprobe_core.numerics.dtypes import Array

# In 2³²ths of a turn for each column. They are far from small fractions, so that no head size or stride cancels.
_TURNS = np.array([0x61C88647, 0x279A7459], np.uint64)
# Four parts of the waves and the sum, as fractions of the norm, so that float32 holds them at any magnitude.
STORED_ROW = np.dtype([("norm", "<f8"), ("shares", "<f4", 5)])
_FEW_ROWS, _MOST_ROWS, _NARROWEST = 1 << 12, 1 << 19, 32


def leading_shape(shape: Sequence[int]) -> tuple[int, ...]:
    """The axes that number a tensor's rows. A row is the last axis, unless that makes too many of them."""
    axes = max(len(shape) - 1, 0)
    while (rows := math.prod(shape[:axes])) > _FEW_ROWS and (
        axes > 2 or rows > _MOST_ROWS or math.prod(shape[axes:]) < _NARROWEST
    ):
        axes -= 1
    return tuple(shape[:axes])


def sketch_width(shape: Sequence[int]) -> int:
    """The number of elements in a row."""
    return math.prod(shape[len(leading_shape(shape)) :])


def stored_length(shape: Sequence[int]) -> int:
    """The bytes of a tensor's sketch."""
    return math.prod(leading_shape(shape)) * STORED_ROW.itemsize


def waves_at(columns: Any) -> Array:
    """The two complex weights of each column, on a new last axis."""
    turns = (np.asarray(columns, np.uint64)[..., None] * _TURNS).astype(np.uint32)
    return np.exp(turns * (2j * math.pi / 2**32))


def linear_weights(width: int) -> Array:
    """With shape (width, 5): a row times this gives the real and imaginary parts of its waves, and its sum."""
    return np.column_stack([waves_at(np.arange(width)).view(np.float64), np.ones(width)])


def pieces(tensor: Any, most: int) -> Iterator[Any]:
    """Views of at most `most` elements, in row-major order. Each holds whole rows, or lies within one row."""
    size = math.prod(tensor.shape)
    if size <= most:
        yield tensor
    elif step := most // (size // tensor.shape[0]):
        yield from (tensor[start : start + step] for start in range(0, tensor.shape[0], step))
    else:
        for index in range(tensor.shape[0]):
            yield from pieces(tensor[index], most)


class RowSums:
    """Adds up the stored rows of a tensor from its `pieces`."""

    def __init__(self, size: int, width: int) -> None:
        self._width = width
        self._norms, self._linear = np.zeros(size // width), np.zeros((size // width, 5))

    def add(self, start: int, norms: Array, linear: Array) -> None:
        """Take the piece from element `start` on: its rows' norms, and their products with `linear_weights`."""
        first, column = divmod(start, self._width)
        rows = slice(first, first + len(norms))
        self._norms[rows] = np.hypot(self._norms[rows], norms)
        waves = np.ascontiguousarray(linear[:, :4], np.float64).view(np.complex128) * waves_at(column)
        self._linear[rows, :4] += waves.view(np.float64)
        self._linear[rows, 4] += linear[:, 4]

    def stored(self) -> bytes | None:
        """None if a sum has overflowed."""
        if not (np.isfinite(self._norms).all() and np.isfinite(self._linear).all()):
            return None
        rows = np.empty(len(self._norms), STORED_ROW)
        rows["norm"] = self._norms
        rows["shares"] = self._linear / np.where(self._norms, self._norms, 1)[:, None]
        return rows.tobytes()
