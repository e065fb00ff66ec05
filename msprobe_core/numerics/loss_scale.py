"""The one guess at a loss scale that no run states, for the comparison and for isolation."""

import math

_LEAST_GUESSED = 64  # a smaller factor on the gradients is more often a mistake, such as a sum for a mean
_TOLERANCE = 0.07  # the norms of half-precision gradients agree better than this


def is_about(ratio: float, scale: float) -> bool:
    """Whether a ratio of two norms is this scale."""
    return math.isclose(ratio, scale, rel_tol=_TOLERANCE)


def power_of_two(ratio: float) -> float | None:
    """The one that a ratio of two norms is, if any."""
    if not 0 < ratio < math.inf:
        return None
    power = 2.0 ** round(math.log2(ratio))
    return power if is_about(ratio, power) else None


def guess_loss_scale(ratio: float) -> float:
    """From the ratio of two runs' gradients: a large power of two or its inverse, and else 1."""
    power = power_of_two(ratio) or 1.0
    return power if max(power, 1 / power) >= _LEAST_GUESSED else 1.0


def stated_loss_scale(target: float | None, golden: float | None) -> float | None:
    """The target's scale over the golden run's, if either run states one."""
    return (target or 1.0) / (golden or 1.0) if target or golden else None
