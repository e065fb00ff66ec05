"""Rounding grows smoothly and a fault is a jump, so each step is held to the errors of the steps just before it."""

import numpy as np

from msprobe_core.numerics.dtypes import Array

WINDOW = 16
"""Steps. The errors of a healthy pair scatter with the batch, and the largest of this many covers that."""
PARTED = 0.3
"""Beyond this usual error, another batch or another kernel would be no jump."""


class RecentValues:
    """The latest values of many quantities."""

    def __init__(self, *shape: int) -> None:
        self.count = 0
        self._values = np.zeros((WINDOW, *shape))

    def add(self, values: Array | float, where: Array | slice = slice(None)) -> None:
        latest = self._values[self.count % WINDOW, None]
        latest[...] = 0
        latest[(0, where) if latest.ndim > 1 else 0] = np.where(np.isfinite(values), values, 0)
        self.count += 1

    def largest(self) -> Array:
        return np.asarray(self._values.max(axis=0))

    def mean(self) -> Array:
        return np.asarray(self._values.sum(axis=0) / max(min(self.count, WINDOW), 1))


def share(difference: Array, scale: Array) -> Array:
    """0 where both are 0, and NaN where either is."""
    return np.asarray(difference / np.where(scale == 0, 1, scale))
