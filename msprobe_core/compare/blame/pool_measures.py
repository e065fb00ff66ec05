"""Ways to measure several tensors as one, which give the same numbers however a run stores the elements."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from itertools import permutations

import numpy as np

from msprobe_core.compare.pair.run import Side
from msprobe_core.dump.records import Leaf
from msprobe_core.numerics.dtypes import Array
from msprobe_core.numerics.row_format import waves_at
from msprobe_core.numerics.row_sketch import RowSketch

PoolMeasure = Callable[[Side, list[Leaf], list[Leaf]], Array | None]
"""Takes a pool's weights, and a tensor of the same shape for each of them."""
PoolMeasures = tuple[PoolMeasure, PoolMeasure]
"""The target's and the golden run's."""

_MOST_REORDERED = 3  # more parts are taken in the order of their calls


def by_rows(side: Side, weights: list[Leaf], tensors: list[Leaf]) -> Array | None:
    """A fingerprint whose signs come from the weights' own rows, so that rows may be stored in any order.

    A sine makes the signs: they change smoothly with a rounded weight, and do not line up with the weight itself.
    """
    projections = []
    for weight, tensor in zip(weights, tensors):
        keys, rows = side.dump.sketch(weight), side.dump.sketch(tensor)
        if keys is None or rows is None or len(weight.shape) < 2 or keys.shape != rows.shape:
            return None
        directions = keys.features / np.where(keys.norms, keys.norms, 1.0)[..., None]
        signs = np.sin(directions.reshape(keys.rows, -1) + np.arange(directions.shape[-1]))
        projections.append(signs.T @ rows.features.reshape(rows.rows, -1))
    return np.asarray(np.sum(projections, axis=0)).ravel()


def by_statistics(side: Side, weights: list[Leaf], tensors: list[Leaf]) -> Array | None:
    """The extremes, the mean and the root mean square of all elements, in whatever order they are."""
    if any(None in leaf.statistics for leaf in tensors):
        return None
    highs, lows, means = (np.array([leaf.statistics[place] for leaf in tensors], float) for place in range(3))
    sizes = [leaf.size for leaf in tensors]
    spread = math.hypot(*(leaf.norm for leaf in tensors)) / math.sqrt(sum(sizes))
    return np.array([highs.max(), lows.min(), np.average(means, weights=sizes), spread])


def as_one_matrix(ours: list[Leaf], theirs: list[Leaf]) -> Iterator[PoolMeasures]:
    """Each way in which one run's matrices, joined and perhaps transposed, have the shape of the other's single one."""
    is_ours_whole = len(ours) == 1
    (whole, *others), parts = (ours, theirs) if is_ours_whole else (theirs, ours)
    if others or any(len(leaf.shape) != 2 for leaf in (whole, *parts)):
        return
    plain = partial(_by_both_axes, order=(0,), axis=0, is_transposed=False)
    for axis in (0, 1) if len(parts) > 1 else (0,):
        length = sum(part.shape[axis] for part in parts)
        for is_transposed in (False, True):
            shape = whole.shape[::-1] if is_transposed else whole.shape
            if length == shape[axis] and all(part.shape[1 - axis] == shape[1 - axis] for part in parts):
                for order in _orders(parts):
                    joined = partial(_by_both_axes, order=order, axis=axis, is_transposed=is_transposed)
                    yield (plain, joined) if is_ours_whole else (joined, plain)


def as_one_vector(ours: list[Leaf], theirs: list[Leaf]) -> Iterator[PoolMeasures]:
    """Each order in which one run's vectors, such as three biases, may lie in the other's single one."""
    is_ours_whole = len(ours) == 1
    (whole, *others), parts = (ours, theirs) if is_ours_whole else (theirs, ours)
    if others or any(len(leaf.shape) != 1 for leaf in (whole, *parts)):
        return
    plain = partial(_end_to_end, order=(0,))
    for order in _orders(parts):
        joined = partial(_end_to_end, order=order)
        yield (plain, joined) if is_ours_whole else (joined, plain)


def _orders(parts: list[Leaf]) -> list[tuple[int, ...]]:
    places = range(len(parts))
    return list(permutations(places)) if len(parts) <= _MOST_REORDERED else [tuple(places)]


def _end_to_end(side: Side, weights: list[Leaf], tensors: list[Leaf], order: tuple[int, ...]) -> Array | None:
    sketches = []
    for place in order:
        sketch = side.dump.sketch(tensors[place])
        if sketch is None or tensors[place].shape != weights[place].shape:
            return None
        sketches.append(sketch)
    return RowSketch.side_by_side(sketches).features


def _by_both_axes(
    side: Side, weights: list[Leaf], tensors: list[Leaf], order: tuple[int, ...], axis: int, is_transposed: bool
) -> Array | None:
    """A sketch projects each row on some waves. This projects the columns on the same ones.

    Transposing the matrix then only transposes the sixteen numbers.
    """
    sketches = []
    for place in order:
        sketch = side.dump.sketch(tensors[place])
        if sketch is None or [*sketch.shape, sketch.width] != weights[place].shape:
            return None
        sketches.append(sketch)
    joined = RowSketch.side_by_side(sketches) if axis else RowSketch.concatenate(sketches)
    left, right = (np.hstack([waves.real, waves.imag]) for waves in (waves_at(np.arange(joined.rows)), joined.waves))
    projections = left.T @ right / 2
    return np.asarray(projections.T if is_transposed else projections).ravel()
