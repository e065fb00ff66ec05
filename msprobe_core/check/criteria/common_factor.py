"""Find a result that is too large or too small by one factor throughout.

Rounding moves elements either way, so its common factor shrinks with their number, and that of a fault does not. This
shows a fault of a few roundings, which each element's own allowance would let through.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from msprobe_core.check.criteria.tolerance import Noise, smallest_step
from msprobe_core.numerics.dtypes import Array

_MOST_ELEMENTS = 1 << 16  # enough to measure a factor to a hundredth of a rounding
# An element counts if it is this many times its noise. Where terms cancel, the reference is itself mostly noise.
_CLEAR_OF_NOISE = 8
# Standard errors that chance may reach: of the scatter that is seen, and of the noise, which is an upper estimate.
_CHANCE_OF_SCATTER, _CHANCE_OF_NOISE = 6, 3


class CommonFactor(NamedTuple):
    excess: float
    """The factor less 1."""
    limit: float
    """The largest magnitude of that which a correct kernel may have."""


def rough_excess(tested: Array, reference: Array) -> float:
    """The least-squares factor less 1, which needs no estimate of the noise."""
    got, expected = _sample(tested), _sample(reference)
    finite = np.isfinite(got) & np.isfinite(expected)
    got, expected = got[finite], expected[finite]
    with np.errstate(all="ignore"):
        return float(np.nan_to_num((got - expected) @ expected / (expected @ expected)))


def common_factor(
    tested: Array, reference: Array, noise: Noise, shared: float, correct_results: Sequence[Array]
) -> CommonFactor:
    """`shared` is the factor that a rounded constant may give to all elements of a correct kernel's result.

    `correct_results` are other right answers. Their factors show how far the errors of this call go together.
    """
    got, expected = _sample(tested), _sample(reference)
    with np.errstate(all="ignore"):
        variance = (expected * noise.relative) ** 2 + smallest_step(tested.dtype) ** 2
        if noise.variance is not None:
            variance += _sample(noise.variance)
        counted = np.isfinite(got) & (np.abs(expected) > _CLEAR_OF_NOISE * np.sqrt(variance))
        if not counted.any():
            return CommonFactor(0.0, math.inf)
        got, expected, variance = got[counted], expected[counted], variance[counted]
        weights = expected / (variance + noise.residue**2)
        weights /= weights @ expected
        excess = float(weights @ (got - expected))
        scatter = float(np.linalg.norm(weights * (got - expected * (1 + excess))))
        chance = max(_CHANCE_OF_SCATTER * scatter, _CHANCE_OF_NOISE * math.sqrt(weights**2 @ variance))
        chance *= math.sqrt(got.size / np.unique(got).size)  # equal elements are rounded alike, and count as one
        others = [abs(weights @ np.nan_to_num(_sample(other)[counted] - expected)) for other in correct_results]
    return CommonFactor(excess, float(shared + max([chance, *(2 * other for other in others)])))


def _sample(array: Array) -> Array:
    """Its elements in float64; of a large array, the same random choice for every array of that size."""
    flat = array.reshape(-1)
    if flat.size > _MOST_ELEMENTS:
        flat = flat[np.random.default_rng(0).integers(flat.size, size=_MOST_ELEMENTS)]
    return flat.astype(np.float64)
