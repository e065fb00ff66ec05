"""Measure two tensors row by row, from their sketches, leaving out the positions that are only padding."""

import math

import numpy as np

from msprobe_core.compare.pair.estimate import Difference, Rows
from msprobe_core.compare.pair.run import INPUTS
from msprobe_core.dump.records import Call, Dump, Leaf
from msprobe_core.numerics.dtypes import Array, is_float
from msprobe_core.numerics.row_sketch import RowSketch

_STANDS_OUT = 4  # times the error of the real positions; padding that differs less has only its own rounding
_FEWEST_ROWS = 4  # for one of them to stand out from the typical one
_NARROWEST = 8  # elements; the error of a shorter row scatters too much to be held to a bound of its own


def compare_rows(target: RowSketch, golden: RowSketch, whole: Difference, valid: Array | None) -> Difference:
    """Refine `whole`, the difference of the whole tensors. `valid` marks the positions that are not padding."""
    if target.width != golden.width or target.rows != golden.rows or not target.rows:
        return whole
    squared = target.reshape(-1).squared_distances(golden.reshape(-1))
    sizes = golden.squared_norms.reshape(-1)
    if target.exact_norms:
        sizes = (
            np.maximum(sizes, target.squared_norms.reshape(-1)) if golden.exact_norms else target.squared_norms.ravel()
        )
    error, padding_differs = _ratio(squared, sizes), False
    if valid is not None and golden.shape in (valid.shape, (valid.size,)):
        kept = _ratio(squared[valid.ravel()], sizes[valid.ravel()])
        if padding_differs := error > _STANDS_OUT * kept:
            error, squared = kept, squared * valid.ravel()
    if padding_differs or whole.method == "statistics" or whole.relation == "unknown":
        whole = Difference(error if padding_differs else max(error, whole.error), "sketches")
    elif whole.method == "fingerprints" and error > whole.error:  # each estimate has its blind spots
        whole = whole._replace(error=error)
    if target.rows < _FEWEST_ROWS or target.width < _NARROWEST or len(golden.shape) > 2:
        return whole._replace(rows=Rows(0.0, 0.0, (), 0, padding_differs))
    # A row that is small by chance is held against the typical one.
    errors = np.sqrt(squared / np.maximum(sizes, _median(sizes) or sizes.mean() or 1.0))
    worst = int(errors.argmax())
    place = tuple(map(int, np.unravel_index(worst, golden.shape)))
    count = int(np.count_nonzero(errors > errors[worst] / 10))
    return whole._replace(rows=Rows(float(errors[worst]), _median(errors), place, count, padding_differs))


def _ratio(squared: Array, sizes: Array) -> float:
    return min(2.0, math.sqrt(squared.sum() / (sizes.sum() or 1.0)))


def _median(values: Array) -> float:
    return float(np.partition(values, len(values) // 2)[len(values) // 2])


class Padding:
    """Finds the mask of real positions among the arguments of the outermost calls."""

    def __init__(self, dump: Dump) -> None:
        self._dump = dump
        self._masks: dict[Call, Array | None] = {}

    def of(self, leaf: Leaf) -> Array | None:
        """The positions that are not padding in the call of the model that the tensor belongs to."""
        if leaf.section not in (*INPUTS, "output") or leaf.call.is_backward:
            return None
        root = leaf.call
        while root.parent is not None:
            root = root.parent
        if root not in self._masks:
            given = (one for one in root.tensors(*INPUTS) if len(one.shape) == 2 and not is_float(one.dtype))
            masks = (self._valid(one) for one in given if root.kind == "module" and one.statistics[:2] == (1, 0))
            self._masks[root] = next((mask for mask in masks if mask is not None), None)
        return self._masks[root]

    def _valid(self, leaf: Leaf) -> Array | None:
        """Each sequence is one stretch of real positions, and the longest sets the width, or the name says so."""
        values = self._dump.values(leaf)
        for real in () if values is None else (True, False):
            valid = np.asarray(values, bool) == real
            is_stretch = (valid[:, 0] + (np.diff(valid.astype(np.int8)) == 1).sum(1) == 1).all()
            is_named = leaf.label.endswith("attention_mask" if real else "padding_mask")
            if is_stretch and (valid.all(1).any() or is_named):
                return valid
        return None
