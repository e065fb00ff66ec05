"""What passes over stored weights tell: their difference, a profile that ignores order, and hashes of their rows."""

import math
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from msprobe_core.checkpoint.weights import StoredPiece, StoredWeight, paired_blocks
from msprobe_core.numerics.dtypes import Array, is_float, roundoff
from msprobe_core.numerics.pairwise import PairSums, pair_sums
from msprobe_core.numerics.summary import summarise

_THREADS = 4


class WeightDifference(NamedTuple):
    """Norms and distance leave out the elements that are not finite. Of weights with equal bits, all are 0."""

    target_norm: float
    golden_norm: float
    distance: float
    cosine: float | None
    nonfinite: int
    """How many elements disagree on NaN or Inf."""
    largest_relative: float

    @property
    def is_zero(self) -> bool:
        return not (self.distance or self.nonfinite)

    @property
    def relative(self) -> float:
        return self.distance / (self.golden_norm or self.target_norm or 1)


def difference(target: StoredWeight, golden: StoredWeight) -> WeightDifference:
    pairs = list(paired_blocks(target, golden))
    if target.dtype == golden.dtype and all(_has_equal_bits(*pair) for pair in pairs):  # three times as fast
        return WeightDifference(0.0, 0.0, 0.0, 1.0, 0, 0.0)
    with ThreadPoolExecutor(_THREADS) as threads:
        blocks = list((threads.map if len(pairs) > 1 else map)(lambda pair: _pair_sums(*pair), pairs))
    aa, bb, ab, dd, nonfinite = (sum(block[index] for block in blocks) for index in range(5))
    cosine = ab / math.sqrt(aa) / math.sqrt(bb) if aa and bb else None if aa or bb else 1.0
    largest = max((block.largest_relative for block in blocks), default=0.0)
    return WeightDifference(math.sqrt(aa), math.sqrt(bb), math.sqrt(dd), cosine, int(nonfinite), largest)


def narrowest(*weights: StoredWeight) -> np.dtype[Any]:
    """The dtype that they can be rounded to for comparing. Integers are never rounded."""
    dtypes = [weight.dtype for weight in weights]
    if not any(is_float(dtype.name) for dtype in dtypes):
        return np.dtype(np.int64)
    if not all(is_float(dtype.name) for dtype in dtypes):
        return np.dtype(np.float64)
    return max(dtypes, key=lambda dtype: roundoff(dtype.name))


def is_rounded(target: StoredWeight, golden: StoredWeight, dtype: np.dtype[Any]) -> bool:
    """Whether one is the other rounded to `dtype`, element for element."""
    with np.errstate(all="ignore"):
        return any(
            all(pair_sums(a.array().astype(dtype), b.array())[3:5] == (0, 0) for a, b in paired_blocks(*pair))
            for pair in ((target, golden), (golden, target))
        )


class Profile(NamedTuple):
    """Numbers that do not depend on the order of the elements."""

    norm: float
    total: float
    high: float
    low: float


def profile(weight: StoredWeight) -> Profile:
    blocks = [(summarise(block.array()), math.prod(block.shape)) for block in weight.blocks()]
    return Profile(
        math.hypot(*(summary.norm for summary, _ in blocks)),
        sum(summary.mean * size for summary, size in blocks),
        max((summary.max for summary, _ in blocks), default=0.0),
        min((summary.min for summary, _ in blocks), default=0.0),
    )


def gaps(own: Profile, others: Array) -> Array:
    """For each row of profiles: about the relative error, if its weight is a rearrangement of that of `own`."""
    extreme = max(abs(own.high), abs(own.low))
    # The errors of a rounding to float8 cancel in the norm, but not in the total or in one element.
    scales = np.maximum([own.norm, 8 * own.norm + abs(own.total), 4 * extreme, 4 * extreme], 1e-30)
    return (abs(others - own) / scales).max(axis=1)


def unordered_hash(weight: StoredWeight, dtype: np.dtype[Any]) -> int:
    """Equal for weights that hold the same elements in any order, after rounding to `dtype`."""
    mixed = (_bits(block, dtype) * np.uint64(0x9E3779B97F4A7C15) for block in weight.blocks())
    return sum(int((bits ^ (bits >> np.uint64(29))).sum()) for bits in mixed) % (1 << 64)


def line_hashes(weight: StoredWeight, dtype: np.dtype[Any]) -> list[Array]:
    """For each axis, a hash of each slice across it, after rounding to `dtype`. The hashes of blocks add up."""
    factors = [np.random.default_rng(0).integers(1 << 64, size=size, dtype=np.uint64) | 1 for size in weight.shape]
    hashes = [np.zeros(size, np.uint64) for size in weight.shape]
    for block in weight.blocks():
        bits = _bits(block, dtype)
        spans = [slice(start, start + size) for start, size in zip(block.corner, block.shape)]
        for axis, span in enumerate(spans):
            reduced = np.moveaxis(bits, axis, 0)
            for rank, other in reversed(list(enumerate(other for other in range(bits.ndim) if other != axis))):
                reduced = np.einsum("...i,i", reduced, factors[other][spans[other]] ** np.uint64(2 * rank + 1))
            hashes[axis][span] += reduced
    return hashes


def _pair_sums(first: StoredPiece, second: StoredPiece) -> PairSums:
    ours, theirs = first.array(), second.array()
    sums = pair_sums(ours, theirs)
    if not sums.dd and ours.dtype.kind in "iu" and theirs.dtype.kind in "iu":  # float64 rounds those above 2**53
        return sums._replace(dd=float(np.count_nonzero(ours != theirs)))
    return sums


def _has_equal_bits(first: StoredPiece, second: StoredPiece) -> bool:
    unsigned = {1: np.uint8, 2: np.uint16, 4: np.uint32, 8: np.uint64}.get(first.dtype.itemsize, first.dtype)
    if first.strides != second.strides:
        return False
    return np.array_equal(first.array().view(unsigned), second.array().view(unsigned))


def _bits(block: StoredPiece, dtype: np.dtype[Any]) -> Array:
    with np.errstate(all="ignore"):
        values = block.array().astype(dtype, copy=False)
        if dtype.kind == "c":
            values = values.real.astype(np.float64) + math.pi * values.imag
        if values.dtype.itemsize <= 4:
            return (values.astype(np.float32) + np.float32(0)).view(np.uint32).astype(np.uint64)  # -0 becomes 0
    bits = (values + 0).view(np.uint64)
    return bits ^ (bits >> np.uint64(32))  # mix high bits into low ones, which a product never does
