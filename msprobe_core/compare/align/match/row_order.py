"""Find the order of a fused weight's rows in the other run, by their content."""

import numpy as np

from msprobe_core.numerics.dtypes import Array
from msprobe_core.numerics.row_sketch import RowSketch

SAME_WEIGHTS = 0.03
"""Weights this close are the same ones, after a cast to bfloat16 or a few steps."""
_MOST_SEARCHES = 1024  # each finds a stretch of rows; a fused projection has three for each group of heads


def row_order(ours: RowSketch, theirs: RowSketch) -> Array | None:
    """The golden row of each row, if most have one. Rows that a fault has changed get those that are left, in order."""
    directions, others = (
        sketch.features / np.where(sketch.norms, sketch.norms, 1)[:, None] for sketch in (ours, theirs)
    )
    count = ours.rows
    order, free = np.full(count, -1), np.ones(count, bool)
    start = 0
    for _ in range(_MOST_SEARCHES):
        distances = np.where(free, np.linalg.norm(others - directions[start], axis=1), np.inf)
        place = int(distances.argmin())
        if distances[place] <= SAME_WEIGHTS:
            rows = np.arange(max(0, start - place), min(count, count + start - place))
            places = rows + place - start
            fits = np.linalg.norm(directions[rows] - others[places], axis=1) <= SAME_WEIGHTS
            misfits = np.cumsum(~(fits & free[places] & (order[rows] < 0)))
            stretch = (misfits == misfits[start - rows[0]]) & fits & free[places] & (order[rows] < 0)
            order[rows[stretch]], free[places[stretch]] = places[stretch], False
            start = int(rows[stretch][-1]) + 1
        else:
            start += 1 + 2 * count // _MOST_SEARCHES
        if start >= count:
            break
    if 2 * free.sum() > count:
        return None
    order[order < 0] = np.flatnonzero(free)
    return order
