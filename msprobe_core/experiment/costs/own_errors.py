"""The own error of each module, element by element, from a run of the target in isolation."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from msprobe_core.compare.combine.isolation import module_of
from msprobe_core.dump.isolation import Boundary
from msprobe_core.dump.records import Dump
from msprobe_core.numerics.dtypes import Array, is_float
from msprobe_core.record.isolation.arrays import arranged
from msprobe_core.record.isolation.golden import GRADIENT, GoldenRun


class OwnError(NamedTuple):
    """What a module's own code has added to the value at one boundary."""

    module: str
    boundary: Boundary
    difference: Array
    cast_share: float
    """The part of its square that any value has in the target's dtype."""


class CollectingRun(GoldenRun):
    """A golden run that holds on to the forward values which it replaces, where they differ."""

    def __init__(self, dump: Dump, sources: Mapping[str, Iterable[str]]) -> None:
        super().__init__(dump, sources)
        self._replaced: dict[str, Array] = {}

    def stand_in(self, row: str, values: Array, golden: Array) -> Array:
        if not row.endswith(GRADIENT) and is_float(values.dtype.name) and not np.array_equal(values, golden):
            self._replaced.setdefault(row, values.copy())
        return golden

    def take_own_errors(self, boundaries: list[Boundary]) -> list[OwnError]:
        """Once, since they take as much memory as the activations."""
        replaced, self._replaced = self._replaced, {}
        parents = {boundary.maker for boundary in boundaries if boundary.kind == "input"}
        errors = []
        for boundary in boundaries:
            values = replaced.pop(boundary.row, None)
            if values is None or not boundary.maker or "complex" in values.dtype.name:
                continue
            golden = arranged(self.load(boundary.golden_row), boundary.axes, values.shape)
            rounded = golden.astype(values.dtype, copy=False)
            if boundary.maker in parents and np.array_equal(values, rounded):
                continue  # a parent has only handed on the golden value, in the target's dtype
            wide = np.float64 if max(values.itemsize, golden.itemsize) > 4 else np.float32
            difference = np.subtract(values, golden, dtype=wide).astype(np.float32, copy=False)
            cast_share = 0.0
            if values.dtype != golden.dtype:
                cast_share = min(1.0, squared(np.subtract(rounded, golden, dtype=wide)) / (squared(difference) or 1.0))
            errors.append(OwnError(module_of(boundary.maker), boundary, difference, cast_share))
        return errors


def squared(values: Array) -> float:
    """The square of the norm."""
    flat = np.ravel(values)
    return float(np.einsum("i,i", flat, flat, dtype=np.float64))
