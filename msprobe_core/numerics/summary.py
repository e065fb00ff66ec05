"""The statistics and the fingerprint of a tensor, from one pass over it in float64."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from msprobe_core.numerics import fingerprint
from msprobe_core.numerics.dtypes import Array, numpy_dtype

try:
    from msprobe_core.numerics import _kernel
except ImportError:
    _kernel = None  # type: ignore[assignment]

NATIVE_KINDS: dict[str, int] = {name: kind for kind, name in enumerate(_kernel.DTYPES)} if _kernel else {}
"""The kernel's number for each dtype that it reads; empty where the kernel could not be built."""

_KINDS_BY_DTYPE = {numpy_dtype(name): kind for name, kind in NATIVE_KINDS.items()}
_CHUNK_ROWS = 1024  # 2 MB of float64: the NumPy path's whole working memory, whatever the tensor's size


class Summary(NamedTuple):
    """The first four describe the finite elements, and are 0 if there is none; the rest are counted."""

    max: float
    min: float
    mean: float
    norm: float
    nan: int
    posinf: int
    neginf: int
    fingerprint: bytes

    @property
    def finite(self) -> bool:
        return not (self.nan or self.posinf or self.neginf)

    def overall(self, size: int) -> tuple[float, float, float, float]:
        """The first four over all `size` elements, with NaN and Inf spreading as in plain arithmetic."""
        high, low, mean, norm, nan, posinf, neginf, _ = self
        if nan:
            return math.nan, math.nan, math.nan, math.nan
        if posinf or neginf:
            high = math.inf if posinf else -math.inf if neginf == size else high
            low = -math.inf if neginf else math.inf if posinf == size else low
            mean, norm = high + low, math.inf
        return high, low, mean, norm


summarise_memory: Any = partial(_kernel.summarise, Summary) if _kernel else None
"""Takes an address, one of `NATIVE_KINDS`, a shape, and strides in elements. Gives None for values too extreme."""


def summarise(array: Array) -> Summary:
    """Summarise an array of any numeric dtype and any strides. Complex statistics are those of the magnitudes."""
    if array.dtype.kind == "c":
        parts = summarise(np.stack([array.real, array.imag], axis=-1))
        return summarise(np.abs(np.atleast_1d(array)))._replace(norm=parts.norm, fingerprint=parts.fingerprint)
    kind = _KINDS_BY_DTYPE.get(array.dtype)
    if kind is not None and array.flags.aligned:
        strides = tuple(stride // array.itemsize for stride in array.strides)
        summary = summarise_memory(array.ctypes.data, kind, array.shape, strides)
        if summary is not None:
            return summary
    return summarise_with_numpy(array)


def summarise_with_numpy(array: Array) -> Summary:
    """The kernel's numbers without the kernel."""
    width = fingerprint.row_width(array.size)
    high, low, nan, posinf, neginf = -math.inf, math.inf, 0, 0, 0
    for chunk in _chunks(array, width):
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
    for index, chunk in enumerate(_chunks(array, width)):
        rows = np.zeros((-(-chunk.size // width), width))
        np.divide(chunk, scale, out=rows.reshape(-1)[: chunk.size], where=np.isfinite(chunk))
        total += float(rows.sum())
        squares += float(np.vdot(rows, rows))
        projections += fingerprint.row_signs(index * _CHUNK_ROWS, len(rows)) @ (rows @ columns)
    norm = math.sqrt(squares)
    packed = fingerprint.pack(projections, norm)
    high, low = (int(array.max()), int(array.min())) if array.dtype.kind in "iu" else (float(high), float(low))
    return Summary(high, low, total / count * scale, norm * scale, nan, posinf, neginf, packed)


def combine(chunks: Array, size: int) -> Summary:
    """The summary of a tensor of `size` elements from a row for each of its chunks, as an accelerator makes them.

    A row holds the finite maximum and minimum, the three counts, and a scale; then the sum, the sum of squares and
    the sixteen projections of the finite elements divided by that scale.
    """
    nan, posinf, neginf = map(int, chunks[:, 2:5].sum(0))
    count = size - nan - posinf - neginf
    if not count:
        return Summary(0.0, 0.0, 0.0, 0.0, nan, posinf, neginf, bytes(64))
    scale = float(chunks[:, 5].max())
    shares = chunks[:, 5] / scale
    mean, norm = float(shares @ chunks[:, 6]) / count, math.sqrt(shares**2 @ chunks[:, 7])
    high, low, packed = (
        float(chunks[:, 0].max()),
        float(chunks[:, 1].min()),
        fingerprint.pack(shares @ chunks[:, 8:], norm),
    )
    return Summary(high, low, mean * scale, norm * scale, nan, posinf, neginf, packed)


def _chunks(array: Array, width: int) -> Iterator[Array]:
    flat = array.reshape(-1) if array.flags.c_contiguous else array.flat
    for start in range(0, array.size, width * _CHUNK_ROWS):
        with np.errstate(invalid="ignore"):  # signalling NaNs
            chunk = flat[start : start + width * _CHUNK_ROWS].astype(np.float64)
        yield chunk
