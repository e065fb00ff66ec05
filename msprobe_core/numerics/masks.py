"""Fill values, such as an attention mask's -10,000 or -inf. They swell a norm until it hides every other element."""

from enum import IntEnum
from typing import NamedTuple

import numpy as np

from msprobe_core.numerics.dtypes import Array

FILL = -9000.0
"""Elements up to this may be fills. The mildest in use is -10,000, which rounding and a score added to it move."""
GAP = 10.0
"""Fills are at least this many times the size of every other element. Without a gap they are ordinary values."""


class Masked(NamedTuple):
    """A tensor's fills, and its other finite elements."""

    fills: int
    where: bytes
    """The fingerprint of a tensor that has 1 at each fill and 0 elsewhere."""
    max: float
    min: float
    mean: float
    norm: float
    fingerprint: bytes
    """With the fills as 0."""


class MaskPart(IntEnum):
    """What a pass over a tensor sees of it. An element that is left out becomes -inf."""

    ALL = 0
    REST = 1
    FILLS = 2
    WHERE = 3

    def of(self, values: Array) -> Array:
        if self is MaskPart.ALL:
            return values
        is_fill = values <= FILL
        if self is MaskPart.WHERE:
            return is_fill.astype(values.dtype)
        return np.where(is_fill == (self is MaskPart.FILLS), values, -np.inf)


def has_finite_fills(high: float, low: float) -> bool:
    """Whether the largest and the smallest finite element leave room for fills other than -inf."""
    return low <= FILL < high and abs(high) * GAP <= -low
