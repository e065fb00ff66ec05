"""What one pass over two tensors tells of their difference, in bounded memory."""

import mmap
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from msprobe_core.numerics.dtypes import Array
from msprobe_core.numerics.native import warn_of_missing_kernels
from msprobe_core.numerics.summary import NATIVE_KINDS

try:
    from msprobe_core.numerics import _pairwise
except ImportError:
    _pairwise = None  # type: ignore[assignment]

AGREE = 0.15
"""Tensors closer than this are the same tensor: above bfloat16's drift, far below the √2 of unrelated ones."""

_TILE_BYTES = 64 << 20  # how much of a mapped file is resident at a time
_NUMPY_TILE = 1 << 16  # elements: NumPy's temporaries then stay in the cache


class PairSums(NamedTuple):
    """The target `a` against the golden `b`. A position where either is not finite counts as 0 in both.

    All is in float64 but the relative errors, which are mindstudio-probe's: in float32 between floats no wider than
    that, and relative to `b`, after adding the machine epsilon to both where `b` is 0.
    """

    aa: float = 0.0
    bb: float = 0.0
    ab: float = 0.0
    dd: float = 0.0
    """The sum of (a - b)²."""
    mismatched: int = 0
    """Positions where the two are not both finite, and not the same NaN or infinity."""
    unaligned: int = 0
    """Those of them that are not just infinities of opposite signs."""
    within_1: int = 0
    """Positions whose relative error is below one thousandth."""
    within_5: int = 0
    largest: float = 0.0
    """The largest absolute error."""
    largest_relative: float = 0.0


def pair_sums(a: Array, b: Array) -> PairSums:
    """Compare two arrays of one size, element by element in row-major order."""
    if _pairwise is None:
        warn_of_missing_kernels()
    if _pairwise is None or not (_is_native(a) and _is_native(b)):
        return pair_sums_with_numpy(a, b)
    return _over_tiles(a, b, _in_kernel, a.size)


def pair_sums_with_numpy(a: Array, b: Array) -> PairSums:
    """The kernel's numbers without the kernel. A complex element counts as its two parts."""
    with np.errstate(all="ignore"):
        return _over_tiles(a, b, _in_numpy, _NUMPY_TILE)


def _over_tiles(a: Array, b: Array, measure: Callable[[Array, Array], PairSums], most: int) -> PairSums:
    if not a.size:
        return PairSums()
    if a.shape != b.shape:
        a, b = (a.reshape(b.shape), b) if a.flags.c_contiguous else (a, b.reshape(a.shape))
    total, unreleased = PairSums(), 0
    for x, y in _tiles(a, b, most):
        tile = measure(x, y)
        added = (old + new for old, new in zip(total[:-2], tile))
        total = PairSums._make((*added, *map(max, total[-2:], tile[-2:])))
        unreleased += max(sum(_reaches(x)), sum(_reaches(y)))
        if unreleased > _TILE_BYTES // 2:
            release_pages(a)
            release_pages(b)
            unreleased = 0
    return total


def _tiles(a: Array, b: Array, most: int) -> Iterator[tuple[Array, Array]]:
    """Halve the axis that reaches farthest until a piece lies close together in both, however they are strided."""
    reaches = list(map(max, _reaches(a), _reaches(b)))
    if a.size <= most and sum(reaches) <= _TILE_BYTES:
        yield a, b
        return
    axis = max(range(a.ndim), key=lambda axis: (reaches[axis], a.shape[axis]))
    for x, y in zip(np.array_split(a, 2, axis), np.array_split(b, 2, axis)):
        yield from _tiles(x, y, most)


def _reaches(array: Array) -> list[int]:
    """The bytes between the first and the last element along each axis."""
    return [(size - 1) * abs(stride) for size, stride in zip(array.shape, array.strides)]


def release_pages(array: Array) -> None:
    """Give back the pages of a file that is mapped read-only: they count as this process's memory."""
    owner: Any = array
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    if isinstance(owner, mmap.mmap) and memoryview(owner).readonly and hasattr(mmap, "MADV_DONTNEED"):
        owner.madvise(mmap.MADV_DONTNEED)


@cache
def _kind(dtype: np.dtype[Any]) -> int | None:
    return NATIVE_KINDS.get(dtype.name) if dtype.isnative else None


def _is_native(array: Array) -> bool:
    return _kind(array.dtype) is not None and array.flags.aligned


def _is_wide(*arrays: Array) -> bool:
    return any(array.dtype.kind in "iub" or array.real.itemsize > 4 for array in arrays)


def _in_kernel(a: Array, b: Array) -> PairSums:
    target, golden = (
        (array.ctypes.data, _kind(array.dtype) or 0, tuple(stride // array.itemsize for stride in array.strides))
        for array in (a, b)
    )
    return PairSums._make(_pairwise.pair_sums(a.shape, _is_wide(a, b), target, golden))


def _in_numpy(a: Array, b: Array) -> PairSums:
    real = np.float64 if _is_wide(a, b) else np.float32
    if "c" in (a.dtype.kind, b.dtype.kind):
        a, b = (np.stack([array.real, array.imag], axis=-1) for array in (a, b))
    x, y = (array.astype(real, order="C").reshape(-1) for array in (a, b))
    mismatched = unaligned = 0
    finite = np.isfinite(x) & np.isfinite(y)
    if not finite.all():
        differs = ~finite & ~(np.isnan(x) & np.isnan(y))
        mismatched, unaligned = int((differs & (x != y)).sum()), int((differs & (abs(x) != abs(y))).sum())
        x[~finite] = y[~finite] = 0
    shift = (y == 0) * np.finfo(real).eps
    relative = abs(((x + shift) - (y + shift)) / (y + shift))
    within = (int((relative < real(bound)).sum()) for bound in (0.001, 0.005))
    p, q = x.astype(np.float64), y.astype(np.float64)
    sums = (float(np.einsum("i,i", u, v)) for u, v in ((p, p), (q, q), (p, q), (p - q, p - q)))
    return PairSums._make((*sums, mismatched, unaligned, *within, float(abs(p - q).max()), float(relative.max())))
