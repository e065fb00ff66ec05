"""Recognise the shape of a difference: a common factor, a common offset, another order, a transposition."""

import math

import numpy as np

from msprobe_core.compare.measure.ruler import Ruler
from msprobe_core.compare.pair.estimate import estimate, statistics_error
from msprobe_core.dump.records import Leaf
from msprobe_core.numerics.dtypes import roundoff
from msprobe_core.numerics.fingerprint import distance, unpack
from msprobe_core.numerics.pairwise import pair_sums


def constant_factor(target: Leaf, golden: Leaf, error: float) -> float | None:
    """The number that turns the golden tensor into the target, if one accounts for most of the error."""
    if not target.norm or not golden.norm or target.size < 2 or target.nonfinite or golden.nonfinite:
        return None
    factor = target.norm / golden.norm
    if target.fingerprint and golden.fingerprint:
        for sign in (1, -1):
            if distance(target.fingerprint, 1.0, golden.fingerprint, sign) < 0.3 * error:
                return sign * factor
        return None
    return factor if estimate(target, golden, factor).error < 0.01 * error else None


def constant_offset(target: Leaf, golden: Leaf, error: float) -> float | None:
    """The number added to every element, if one accounts for the error."""
    shifts = [a - b for a, b in zip(target.statistics[:3], golden.statistics[:3]) if a is not None and b is not None]
    if len(shifts) < 3 or target.size < 2 or not shifts[2]:
        return None
    share = abs(shifts[2]) * math.sqrt(target.size) / (max(target.norm, golden.norm) or 1.0)
    return shifts[2] if share > 0.3 * error and max(shifts) - min(shifts) < 0.05 * abs(shifts[2]) else None


def in_proportion(first: tuple[Leaf, Leaf], second: tuple[Leaf, Leaf], scale: float) -> bool:
    """Whether one pair's difference is a multiple of another's. `scale` divides the first pair's target."""
    if not all(leaf.fingerprint and leaf.size == first[0].size for leaf in (*first, *second)):
        return False
    a, b, c, d = (np.array(unpack(leaf.fingerprint or b"", leaf.norm)) for leaf in (*first, *second))
    ours, theirs = a / scale - b, c - d
    return bool(abs(ours @ theirs) > 0.95 * np.linalg.norm(ours) * np.linalg.norm(theirs))


def differ_alike(first: tuple[Leaf, Leaf], second: tuple[Leaf, Leaf], scale: float) -> bool:
    """Whether two pairs have one difference, in direction and size. `scale` divides all but the first golden tensor."""
    if not all(leaf.fingerprint and leaf.size == first[0].size for leaf in (*first, *second)):
        return False
    a, b, c, d = (np.array(unpack(leaf.fingerprint or b"", leaf.norm)) for leaf in (*first, *second))
    return bool(np.linalg.norm(a - b * scale - (c - d)) < 0.2 * np.linalg.norm(c - d))


def fits(leaf: Leaf, dtype: str) -> bool:
    """Whether the dtype holds the tensor's extremes exactly, as it would if the tensor had been rounded to it."""
    return all((math.frexp(value or 0.0)[0] / roundoff(dtype)).is_integer() for value in leaf.statistics[:2])


def stored_in(target: Leaf, golden: Leaf, error: float) -> str:
    """The half precision that accounts for the error, and that the target alone fits."""
    halves = ("bfloat16", "float16")
    return next(
        (half for half in halves if fits(target, half) and not fits(golden, half) and error < roundoff(half)), ""
    )


def is_permutation(target: Leaf, golden: Leaf, error: float, noise: float) -> bool:
    """Whether the two hold the same values in another order, as far as statistics can tell."""
    if target.size != golden.size or error < 10 * noise or target.nonfinite != golden.nonfinite:
        return False
    norms = abs(target.norm - golden.norm) / (golden.norm or 1.0)
    return norms <= noise / 4 and (statistics_error(target, golden) or 0.0) <= noise


def is_transposed(target: Leaf, golden: Leaf, ruler: Ruler, noise: float) -> bool:
    """Whether saved tensors show that the last two axes are swapped."""
    if len(target.shape) < 2 or target.shape != [*golden.shape[:-2], *golden.shape[:-3:-1]]:
        return False
    arrays = ruler.load(target, golden)
    if arrays is None:
        return False
    sums = pair_sums(arrays[0], arrays[1].reshape(golden.shape).swapaxes(-1, -2))
    return sums.dd <= noise**2 * sums.bb
