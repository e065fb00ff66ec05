"""The error that a value may have: a pure function of how it was computed, and of its inputs' errors."""

import math
from functools import lru_cache
from typing import NamedTuple

from msprobe_core.compare.blame import constants as c


class Computation(NamedTuple):
    """How a value was made from the nearest values that were measured."""

    roundoff: float
    method: str = "tensors"
    """What its error was measured from."""
    is_region: bool = False
    """Whether it is several ops, or code that was not recorded."""
    steps: int = 1
    """The ops in a row, or the gradients that are summed one by one."""
    is_simple: bool = False
    """Whether it only moves, adds or scales elements."""
    sums: bool = True
    """False if it is known to sum nothing long."""
    is_directed: bool = False
    """Whether the difference is known to have a direction, which rounding has not."""
    is_approximated: bool = False
    scatters: bool = False
    magnification: float = 1.0
    """How much larger its terms are than it."""
    lost: float = 0.0
    """The error from terms that are too small to register: beside the dtype's range, or beside a running sum."""


@lru_cache(maxsize=256)
def rounding(how: Computation) -> float:
    """What the computation adds to exact inputs."""
    roundings = max(c.REGION_ROUNDINGS, how.steps / c.REGION_ROUNDINGS) if how.is_region else c.OP_ROUNDINGS
    own = roundings * how.roundoff + c.SUMMATION * min(how.roundoff, c.FLOAT32) * how.sums
    library = c.LIBRARY * min(1.0, how.roundoff / c.FLOAT32) * how.is_approximated
    return max(own, library, c.RESOLUTION * (how.method != "tensors"))


def bound(how: Computation, inherited: float, drift: float) -> float:
    """For a smooth function."""
    gain = c.SIMPLE_GAIN if how.is_simple or how.is_directed else c.GAIN * (c.REGION_GAIN if how.is_region else 1.0)
    gain *= (c.SCATTER_GAIN if how.scatters else 1.0) * (c.STATISTICS_GAIN if how.method == "statistics" else 1.0)
    return (gain * max(inherited, c.DRIFT_SHARE * drift) + rounding(how)) * how.magnification + how.lost


def jump_bound(perturbation: float, size: int, largest: float) -> float:
    """For a function with jumps. `largest` is the error that one element on the other side of a jump can make."""
    return c.JUMP_GAIN * math.sqrt(perturbation) + largest * (perturbation * size > c.UNLIKELY)


def result_bound(roundoff: float, magnified: float = 0.0, is_gradient: bool = False) -> float:
    """For a result of the whole run, however gradually its error has grown."""
    digits = c.RESULT_GAIN * math.sqrt(roundoff) + c.GAIN * max(
        c.LIBRARY * min(1.0, roundoff / c.FLOAT32), c.RESOLUTION
    )
    return digits * (c.GRADIENT_GAIN if is_gradient else 1.0) + c.MAGNIFIED_GAIN * magnified
