"""The default judgement: is each element, each row and the whole tensor as near the reference as rounding explains?

Each element has a noise: the error that a correct kernel may have there. A group of elements fails when the norm of its
errors exceeds the norm of its noise by more than chance allows, and chance counts for less the larger the group is.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import ml_dtypes
import numpy as np

from msprobe_core.numerics.dtypes import Array

# A lone element may reach 7 times its noise and a row of 144 1.5 times, while a large tensor must stay within it.
_CHANCE = 6.0
_SHORTEST_ROW, _LONGEST_ROW = 16, 1 << 16
_CHUNK = 1 << 15  # elements: the temporaries stay in the cache
_SMALLEST_NOISE = 1e-75  # its fourth power is still a float64


class Excess(NamedTuple):
    """The group of elements, by row-major position, that uses the most of its allowance."""

    score: float
    """Its error over its limit: more than 1 fails."""
    start: int = 0
    stop: int = 0
    error: float = 0.0
    """The norm of its errors."""
    limit: float = 0.0
    size: float = 0.0
    """The norm of the reference there."""


@dataclass
class Noise:
    relative: float
    """The part that is in proportion to the element."""
    residue: float = 0.0
    """A further noise that any element or row may have, though not the whole tensor."""
    variance: Array | None = None
    """The square of each element's further part."""


def smallest_step(dtype: np.dtype[np.generic]) -> float:
    """What underflow may cost. Devices flush subnormal numbers to zero, except those of the narrow-range dtypes."""
    info = ml_dtypes.finfo(dtype)
    return float(info.smallest_subnormal if info.nexp < 8 else info.smallest_normal)


def differences(tested: Array, reference: Array) -> Array:
    """Absolute errors in float64: 0 where both are not finite in the same way, infinite where they disagree on that."""
    wide = np.complex128 if "c" in (tested.dtype.kind, reference.dtype.kind) else np.float64
    with np.errstate(all="ignore"):
        got, expected = tested.astype(wide), reference.astype(wide)
        errors: Array = np.asarray(np.abs(got - expected))
        if not math.isfinite(errors.max(initial=0.0)):
            rounded = reference.astype(tested.dtype).astype(wide)  # a value beyond the dtype's range becomes Inf
            agree = (got == rounded) | (np.isnan(expected) & ~np.isfinite(got))
            errors = np.where(np.isfinite(errors), errors, np.where(agree, 0.0, np.inf))
    return errors


def worst_excess(tested: Array, reference: Array, noise: Noise, as_whole: bool = False) -> Excess:
    """Judge a float tensor against a reference of its shape: by elements, by rows and whole, or only `as_whole`."""
    width = _row_width(tested.shape)
    floor = max(smallest_step(tested.dtype), _SMALLEST_NOISE)
    flat = [array.reshape(-1) for array in (tested, reference, noise.variance) if array is not None]
    element, row, totals = Excess(0.0), Excess(0.0), np.zeros(4)
    with np.errstate(all="ignore"):
        for start, stop in _spans(tested.size, width):
            got, expected, *further = (array[start:stop] for array in flat)
            errors = np.square(differences(got, expected)).reshape(-1, min(width, stop - start))
            sizes = np.square(np.abs(expected), dtype=np.float64).reshape(errors.shape)
            if not math.isfinite(sizes.max()):
                sizes[~np.isfinite(sizes)] = 0.0
            variance = sizes * noise.relative**2 + floor**2
            if further:
                variance += further[0].reshape(errors.shape)
            sums = np.stack([errors.sum(1), variance.sum(1), np.einsum("ij,ij->i", variance, variance), sizes.sum(1)])
            totals += sums.sum(1)
            if noise.residue:
                variance += noise.residue**2
                sums[1:3] = variance.sum(1), np.einsum("ij,ij->i", variance, variance)
            row = max(row, _worst_group(sums, start, errors.shape[1]))
            element = max(element, _worst_element(errors, variance + sums[1, :, None] / errors.shape[1], sizes, start))
        whole = _worst_group(totals[:, None], 0, tested.size)
    return whole if as_whole else _most_telling(_most_telling(element, row), whole)


def _most_telling(small: Excess, large: Excess) -> Excess:
    """If both fail: the smaller group if it holds most of the larger one's error."""
    if min(small.score, large.score) <= 1:
        return max(small, large)
    return small if small.error >= 0.8 * large.error else large


def _worst_group(sums: Array, start: int, width: int) -> Excess:
    errors, variance, squared_variance, sizes = sums
    # The root of the squared variance over the variance is 1/sqrt(n) for n equal elements, and 1 if one dominates.
    limits = np.sqrt(variance) * (1 + _CHANCE * np.sqrt(squared_variance) / variance)
    scores = np.nan_to_num(np.sqrt(errors) / limits, posinf=np.inf)
    at = int(scores.argmax())
    first = start + at * width
    return Excess(float(scores[at]), first, first + width, errors[at] ** 0.5, limits[at], sizes[at] ** 0.5)


def _worst_element(errors: Array, variance: Array, sizes: Array, start: int) -> Excess:
    at = int((errors / variance).argmax())
    error, limit = math.sqrt(errors.flat[at]), math.sqrt(variance.flat[at]) * (1 + _CHANCE)
    return Excess(error / limit, start + at, start + at + 1, error, limit, math.sqrt(sizes.flat[at]))


def _row_width(shape: tuple[int, ...]) -> int:
    """The last axis, with as many before it as it takes to hold enough elements."""
    width = 1
    for length in reversed(shape):
        if width < _SHORTEST_ROW:
            width *= length
    return max(1, min(width, _LONGEST_ROW))


def _spans(size: int, width: int) -> Iterator[tuple[int, int]]:
    """Runs of whole rows, then what is left."""
    whole, step = size - size % width, max(1, _CHUNK // width) * width
    yield from ((start, min(start + step, whole)) for start in range(0, whole, step))
    if whole < size:
        yield whole, size


def describe_place(excess: Excess, shape: tuple[int, ...]) -> str:
    count = excess.stop - excess.start
    if count == math.prod(shape):
        return "as a whole"
    index = [str(int(at)) for at in np.unravel_index(excess.start, shape)]
    for axis in range(len(shape), 0, -1):
        if math.prod(shape[axis:]) == count:
            return f"at [{', '.join(index[:axis] + [':'] * (len(shape) - axis))}]"
    return f"from [{', '.join(index)}] on"
