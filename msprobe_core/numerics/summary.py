"""The statistics, the fingerprint and the row sketch of a tensor, from one pass over it."""

import math
from collections.abc import Callable, Iterator
from enum import IntEnum
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np

from msprobe_core.numerics import fingerprint
from msprobe_core.numerics.dtypes import Array, is_float, numpy_dtype
from msprobe_core.numerics.masks import FILL, GAP, Masked, MaskPart, has_finite_fills
from msprobe_core.numerics.native import warn_of_missing_kernels
from msprobe_core.numerics.row_format import RowSums, linear_weights, pieces, sketch_width

try:
    from msprobe_core.numerics import _kernel
except ImportError:
    _kernel = None  # type: ignore[assignment]

NATIVE_KINDS: dict[str, int] = {name: kind for kind, name in enumerate(_kernel.DTYPES)} if _kernel else {}
"""The kernel's number for each dtype that it reads; empty where the kernel could not be built."""

_KINDS_BY_DTYPE = {numpy_dtype(name): kind for name, kind in NATIVE_KINDS.items()}
_FLOAT_KINDS = frozenset(kind for name, kind in NATIVE_KINDS.items() if is_float(name))
_CHUNK_ROWS = 1024  # 2 MB of float64: the NumPy path's whole working memory, whatever the tensor's size
_SKETCH_PIECE = 1 << 15  # elements, each of which has five weights


class Detail(IntEnum):
    """What is kept of a tensor beside its statistics and its fingerprint."""

    NONE = 0
    VALUES = 1
    """The values of a small one."""
    ROWS = 2
    """The values of a small one, and the row sketch of any other."""


_WHOLE_FLOATS = 16  # elements: as many as a fingerprint has numbers
_WHOLE_INTEGERS = {Detail.VALUES: 1 << 14, Detail.ROWS: 1 << 16}  # a batch of token ids


class Summary(NamedTuple):
    """The first four describe the finite elements, and are 0 if there is none; the next three count the others."""

    max: float
    min: float
    mean: float
    norm: float
    nan: int
    posinf: int
    neginf: int
    fingerprint: bytes
    masked: Masked | None = None
    sketch: bytes | None = None
    """The rows as they are stored."""
    values: bytes | None = None
    """The elements in row-major order, in their own dtype."""

    @property
    def finite(self) -> bool:
        return not (self.nan or self.posinf or self.neginf)

    def count_finite(self, size: int) -> int:
        return size - self.nan - self.posinf - self.neginf

    def overall(self, size: int) -> tuple[float, float, float, float]:
        """The first four over all `size` elements, with NaN and Inf spreading as in plain arithmetic."""
        high, low, mean, norm, nan, posinf, neginf = self[:7]
        if nan:
            return math.nan, math.nan, math.nan, math.nan
        if posinf or neginf:
            high = math.inf if posinf else -math.inf if neginf == size else high
            low = -math.inf if neginf else math.inf if posinf == size else low
            mean, norm = high + low, math.inf
        return high, low, mean, norm


Scanner = Callable[[int], Summary | None]
"""Summarises the tensor at an address. Gives None for values too extreme for the kernel."""


@lru_cache(maxsize=4096)
def plan_detail(shape: tuple[int, ...], floating: bool, detail: Detail) -> tuple[bool, int]:
    """Whether a tensor is kept whole, and the width of its sketch's rows; 0 for no sketch."""
    whole = detail > Detail.NONE and math.prod(shape) <= (_WHOLE_FLOATS if floating else _WHOLE_INTEGERS[detail])
    return whole, sketch_width(shape) if detail is Detail.ROWS and not whole else 0


def memory_scanner(kind: int, shape: tuple[int, ...], strides: tuple[int, ...], detail: Detail) -> Scanner:
    """For all tensors that lie alike in memory. Takes one of `NATIVE_KINDS`, and strides in elements."""
    whole, width = plan_detail(shape, kind in _FLOAT_KINDS, detail)
    return partial(_kernel.summarise, Summary, Masked, kind, shape, strides, whole, width)


def summarise_memory(
    address: int, kind: int, shape: tuple[int, ...], strides: tuple[int, ...], detail: Detail = Detail.NONE
) -> Summary | None:
    return memory_scanner(kind, shape, strides, detail)(address)


def summarise(array: Array, detail: Detail = Detail.NONE) -> Summary:
    """Summarise an array of any numeric dtype and any strides. Complex statistics are those of the magnitudes."""
    whole, width = plan_detail(array.shape, _is_floating(array.dtype), detail)
    summary = summarise_with_sketch(array, width)
    return summary._replace(values=array.tobytes()) if whole else summary


def summarise_with_sketch(array: Array, width: int) -> Summary:
    """With a sketch of rows of `width` elements, unless that is 0 or the array is complex."""
    if array.dtype.kind == "c":
        parts = summarise(np.stack([array.real, array.imag], axis=-1))
        return summarise(np.abs(np.atleast_1d(array)))._replace(norm=parts.norm, fingerprint=parts.fingerprint)
    kind = _KINDS_BY_DTYPE.get(array.dtype)
    if kind is not None and array.flags.aligned:
        strides = tuple(stride // array.itemsize for stride in array.strides)
        summary = _kernel.summarise(Summary, Masked, kind, array.shape, strides, False, width, array.ctypes.data)
        if summary is not None:
            return summary
    if not NATIVE_KINDS:
        warn_of_missing_kernels()
    return summarise_with_numpy(array, width)


def summarise_with_numpy(array: Array, width: int = 0) -> Summary:
    """The kernel's numbers without the kernel."""
    summary = _scan_array(array, width, MaskPart.ALL)
    return _with_mask(summary, array, width) if _is_floating(array.dtype) else summary


@lru_cache
def _is_floating(dtype: np.dtype[np.generic]) -> bool:
    return is_float(dtype.name)


def _with_mask(summary: Summary, array: Array, width: int) -> Summary:
    """Describe the fills, if there are any, and leave them out of the sketch."""
    rest = summary
    if has_finite_fills(summary.max, summary.min):
        rest = _scan_array(array, width, MaskPart.REST)
        least = -GAP * max(rest.max, -rest.min)
        if least < FILL and _statistics(array, MaskPart.FILLS).max > least:
            return summary
    elif summary.min <= FILL or not summary.neginf or not summary.count_finite(array.size):
        return summary
    where = _statistics(array, MaskPart.WHERE)
    masked = Masked(rest.neginf, where.fingerprint, rest.max, rest.min, rest.mean, rest.norm, rest.fingerprint)
    return summary._replace(masked=masked, sketch=rest.sketch)


def _scan_array(array: Array, width: int, part: MaskPart) -> Summary:
    summary = _statistics(array, part)
    return summary._replace(sketch=_sketch(array, width, part)) if width else summary


def _statistics(array: Array, part: MaskPart) -> Summary:
    width = fingerprint.row_width(array.size)
    high, low, nan, posinf, neginf = -math.inf, math.inf, 0, 0, 0
    for chunk in _chunks(array, width, part):
        finite = chunk[np.isfinite(chunk)]
        high, low = max(high, finite.max(initial=-math.inf)), min(low, finite.min(initial=math.inf))
        if finite.size < chunk.size:
            nan += int(np.isnan(chunk).sum())
            posinf += int(np.isposinf(chunk).sum())
            neginf += int(np.isneginf(chunk).sum())
    count = array.size - nan - posinf - neginf
    if not count:
        return Summary(0.0, 0.0, 0.0, 0.0, nan, posinf, neginf, bytes(64))
    # A power of two scales exactly, and keeps the squares of extreme float64 values in range.
    scale = 2.0 ** (math.frexp(max(abs(high), abs(low)))[1] - 1)
    total, squares, projections = 0.0, 0.0, np.zeros((4, 4))
    columns = fingerprint.column_signs(width).T
    for index, chunk in enumerate(_chunks(array, width, part)):
        rows = np.zeros((-(-chunk.size // width), width))
        np.divide(chunk, scale, out=rows.reshape(-1)[: chunk.size], where=np.isfinite(chunk))
        total += float(rows.sum())
        squares += float(np.vdot(rows, rows))
        projections += fingerprint.row_signs(index * _CHUNK_ROWS, len(rows)) @ (rows @ columns)
    norm = math.sqrt(squares)
    packed = fingerprint.pack(projections, norm)
    high, low = (int(array.max()), int(array.min())) if array.dtype.kind in "iu" else (float(high), float(low))
    return Summary(high, low, total / count * scale, norm * scale, nan, posinf, neginf, packed)


def _sketch(array: Array, width: int, part: MaskPart) -> bytes | None:
    sums, weights, start = RowSums(array.size, width), linear_weights(min(width, _SKETCH_PIECE)), 0
    for piece in pieces(array, _SKETCH_PIECE):
        rows = _widened(piece, part).reshape(-1, min(width, piece.size))
        rows[~np.isfinite(rows)] = 0
        scales = np.ldexp(0.5, np.frexp(np.abs(rows).max(1))[1])
        rows /= scales[:, None]
        with np.errstate(over="ignore", invalid="ignore"):
            sums.add(start, np.linalg.norm(rows, axis=1) * scales, rows @ weights[: rows.shape[1]] * scales[:, None])
        start += piece.size
    return sums.stored()


def _chunks(array: Array, width: int, part: MaskPart) -> Iterator[Array]:
    flat = array.reshape(-1) if array.flags.c_contiguous else array.flat
    for start in range(0, array.size, width * _CHUNK_ROWS):
        yield _widened(flat[start : start + width * _CHUNK_ROWS], part)


def _widened(values: Array, part: MaskPart) -> Array:
    with np.errstate(invalid="ignore"):  # signalling NaNs
        return part.of(np.array(values, np.float64, order="C", ndmin=1))
