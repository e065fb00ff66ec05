"""Measure two tensors row by row, from their sketches, leaving out the positions that are only padding."""

import math
from itertools import repeat

import numpy as np
from msgspec.structs import replace

from msprobe_core.compare.pair.estimate import Difference, Rows
from msprobe_core.compare.pair.run import INPUTS
from msprobe_core.dump.records import Call, Dump, Leaf
from msprobe_core.numerics.dtypes import Array
from msprobe_core.numerics.row_sketch import RowSketch

_STANDS_OUT = 4  # times the error of the real positions; padding that differs less has only its own rounding
_ADDED_BY_PADDING = 0.03  # to the error; it stands out with this much too, as beside the noise of quantisation
_NOTICEABLE = 1.2  # times the error of the real positions; less is within the margin of every prediction
_FEWEST_ROWS = 4  # for one of them to stand out from the typical one
_MANY_ROWS = 16
_NARROWEST = 8  # elements; the error of a shorter row scatters too much to be held to a bound of its own


def compare_rows(
    target: RowSketch, golden: RowSketch, wholes: list[Difference], valid: Array | None
) -> list[Difference]:
    """Refine `wholes`, the differences of whole tensors, which the first axis of the sketches numbers.

    `valid` marks the positions that are not padding.
    """
    if target.width != golden.width or target.rows != golden.rows or not target.rows:
        return wholes
    shape = golden.shape[1:]
    if target.shape != golden.shape:
        target = target.reshape(*golden.shape)
    squared, sizes = (
        squares.reshape(len(wholes), -1) for squares in (target.squared_distances(golden), _sizes(target, golden))
    )
    errors = _ratios(squared, sizes)

    def measured(errors: Array, left_out: Array) -> list[Difference]:
        if squared.shape[1] < _FEWEST_ROWS or target.width < _NARROWEST or len(shape) > 2:
            rows = [Rows(0.0, 0.0, (), differs) for differs in left_out.tolist()]
        else:
            rows = _worst_rows(squared, sizes, shape, left_out, valid)
        return list(map(_refined, wholes, errors.tolist(), rows))

    differences = measured(errors, np.zeros(len(wholes), bool))
    if valid is None or shape not in (valid.shape, (valid.size,)):
        return differences
    kept = _ratios(squared.compress(valid.ravel(), 1), sizes.compress(valid.ravel(), 1))
    stands_out = errors > np.minimum(_STANDS_OUT * kept, kept + _ADDED_BY_PADDING)
    adds = stands_out | (errors > _NOTICEABLE * kept)
    if adds.any():
        squared[adds] *= valid.ravel()
        lessened = measured(kept, adds)
        for at in np.flatnonzero(adds):
            differences[at] = lessened[at] if stands_out[at] else replace(differences[at], without_padding=lessened[at])
    return differences


def _sizes(target: RowSketch, golden: RowSketch) -> Array:
    if not target.exact_norms:
        return golden.squared_norms
    return np.maximum(target.squared_norms, golden.squared_norms) if golden.exact_norms else target.squared_norms


def _worst_rows(
    squared: Array, sizes: Array, shape: tuple[int, ...], padding_differs: Array, valid: Array | None
) -> list[Rows]:
    # Divide by at least the typical row's size, so that a row near zero does not get a huge relative error.
    typical_sizes = _or(_medians(sizes), _or(sizes.mean(1), 1.0))
    errors = np.sqrt(squared / np.maximum(sizes, typical_sizes[:, None]))
    worst = errors.max(1)
    worst_rows, at = np.unique(errors.argmax(1), return_inverse=True)
    distinct = list(zip(*(axis.tolist() for axis in np.unravel_index(worst_rows, shape))))
    places = map(distinct.__getitem__, at.tolist())
    gross = np.sqrt(squared / np.maximum(sizes, _or(sizes.mean(1), 1.0)[:, None])).max(1)
    typical, are_many = _medians(errors), repeat(errors.shape[1] >= _MANY_ROWS)
    if valid is not None and padding_differs.any():
        typical[padding_differs] = _medians(errors[padding_differs].compress(valid.ravel(), 1))
    return list(map(Rows, worst.tolist(), typical.tolist(), places, padding_differs.tolist(), gross.tolist(), are_many))


def _refined(whole: Difference, error: float, rows: Rows) -> Difference:
    if rows.padding_differs or whole.method == "statistics" or whole.relation == "unknown":
        return Difference(error if rows.padding_differs else max(error, whole.error), "sketches", "", rows)
    if whole.method != "fingerprints":
        error = whole.error
    elif rows.are_many:
        # Sketches and fingerprints each miss some differences. Their root mean square varies less than either.
        error = math.hypot(error, whole.error) / math.sqrt(2)
    else:
        error = max(error, whole.error)
    return Difference(error, whole.method, whole.relation, rows)


def _ratios(squared: Array, sizes: Array) -> Array:
    return np.fmin(2.0, np.sqrt(squared.sum(1) / _or(sizes.sum(1), 1.0)))


def _medians(values: Array) -> Array:
    middle = values.shape[1] // 2
    return np.partition(values, middle)[:, middle]


def _or(values: Array, instead: Array | float) -> Array:
    return np.where(values, values, instead)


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
            given = (leaf for leaf in root.tensors(*INPUTS) if len(leaf.shape) == 2 and not leaf.is_float)
            masks = (self._valid(leaf) for leaf in given if root.kind == "module" and leaf.statistics[:2] == (1, 0))
            self._masks[root] = next((mask for mask in masks if mask is not None), None)
        return self._masks[root]

    def _valid(self, leaf: Leaf) -> Array | None:
        values = self._dump.values(leaf)
        return None if values is None else real_positions(values, leaf.label)


def real_positions(mask: Array, name: str) -> Array | None:
    """Each sequence is one stretch of real positions, and the longest sets the width, or the name says so."""
    for real in (True, False):
        valid = np.asarray(mask, bool) == real
        is_stretch = (valid[:, 0] + (np.diff(valid.astype(np.int8)) == 1).sum(1) == 1).all()
        is_named = name.endswith("attention_mask" if real else "padding_mask")
        if is_stretch and (valid.all(1).any() or is_named):
            return valid
    return None
