"""The terms that need no look at an op: what rounding adds, the gain of unknown code, jumps, and a run's results."""

import math
from functools import lru_cache

from msgspec import Struct

from msprobe_core.compare.predict import constants as c


class Computation(Struct, frozen=True, gc=False):
    """How a value was made from the nearest values that were measured."""

    roundoff: float
    method: str = "tensors"
    """What its error was measured from."""
    is_region: bool = False
    """Whether it is several ops, or code that was not recorded."""
    steps: int | None = None
    """The ops that round in a row, or the gradients that are summed one by one; None if unknown."""
    is_simple: bool = False
    """Whether it only moves, adds or scales elements."""
    sums: bool = True
    """False if it is known to sum nothing long."""
    is_approximated: bool = False
    scatters: bool = False
    is_layer: bool = False
    """Whether it is a layer that the table of ops knows, such as `Linear`, and so magnifies error as one op does."""


@lru_cache(maxsize=256)
def rounding(how: Computation) -> float:
    """What the computation adds to exact inputs."""
    roundings = c.OP_ROUNDINGS
    if how.is_region:
        steps = c.REGION_ROUNDINGS**2 if how.steps is None else how.steps
        roundings = max(roundings, min(math.sqrt(2 * steps), c.REGION_ROUNDINGS), steps / c.REGION_ROUNDINGS)
    own = roundings * how.roundoff
    if how.sums:
        own += c.SUMMATION * min(how.roundoff, c.FLOAT32)
    if how.is_approximated:
        own = max(own, c.LIBRARY * min(1.0, how.roundoff / c.FLOAT32))
    return own if how.method == "tensors" else max(own, c.RESOLUTION)


@lru_cache(maxsize=256)
def general_gain(how: Computation) -> float:
    """On the largest inherited error, where no family predicts the result's."""
    gain = c.SIMPLE_GAIN if how.is_simple else c.GAIN
    if how.is_region and not (how.is_simple or how.is_layer):
        gain *= c.REGION_GAIN
    if how.scatters:
        gain *= c.SCATTER_GAIN
    return gain * c.STATISTICS_GAIN if how.method == "statistics" else gain


def jump_bound(perturbation: float, size: int, largest: float) -> float:
    """For a function with jumps. `largest` is the error that one element on the other side of a jump can make."""
    bound = c.JUMP_GAIN * math.sqrt(perturbation)
    return bound + largest if perturbation * size > c.UNLIKELY else bound


def result_bound(roundoff: float, magnified: float = 0.0, is_gradient: bool = False) -> float:
    """For a result of the whole run, however gradually its error has grown."""
    digits = c.RESULT_GAIN * math.sqrt(roundoff) + c.GAIN * max(
        c.LIBRARY * min(1.0, roundoff / c.FLOAT32), c.RESOLUTION
    )
    return digits * (c.GRADIENT_GAIN if is_gradient else 1.0) + c.MAGNIFIED_GAIN * magnified
