"""The difference between two saved tensors: a histogram, a heat map and the worst elements."""

import msgspec
import numpy as np

from msprobe_core.numerics.dtypes import Array
from msprobe_core.numerics.masks import FILL
from msprobe_core.report.html.heat_map import HeatMap, axes_title, heat_map, index_of
from msprobe_core.report.html.wording import number

_BINS = 41  # odd, so that no difference at all has a bar of its own
_MOST_LISTED = 5
_MOST_ELEMENTS = 1 << 22  # of a larger tensor, evenly spaced rows stand for the rest
LARGEST_DRAWN = 1 << 25  # rows from all over a mapped file bring all of it into memory


class Element(msgspec.Struct):
    index: list[int]
    target: str
    golden: str
    difference: str


class Picture(msgspec.Struct):
    """Of target minus golden, seen as a matrix whose columns are the last axis."""

    shape: list[int]
    largest: float
    """The largest finite difference: the histogram reaches this far on both sides of zero."""
    counts: list[int]
    heat: HeatMap
    """Shaded by the difference, as a share of `largest`."""
    worst: list[Element]
    sampled: bool


def picture(target: Array, golden: Array, scale: float = 1.0, masked: bool = False) -> Picture | None:
    """None for tensors that cannot be subtracted, are equal or are huge.

    `scale` divides the target. If both are `masked`, one fill value is as good as another.
    """
    if np.squeeze(target).shape != np.squeeze(golden).shape or not target.size:
        return None
    if target.size > LARGEST_DRAWN or max(target.shape, default=1) > _MOST_ELEMENTS:
        return None
    last = max((axis for axis, size in enumerate(target.shape) if size > 1), default=0)
    columns = target.shape[last] if target.ndim else 1
    rows = target.size // columns
    stride = min(rows, -(-target.size // _MOST_ELEMENTS))
    ours, theirs = (_real(array.reshape(rows, columns)[::stride]) for array in (target, golden))
    with np.errstate(all="ignore"):
        ours /= scale
        difference = ours - theirs
    if masked:
        difference[(ours <= FILL) & (theirs <= FILL)] = 0.0
    finite = np.isfinite(difference)
    shades = np.where(finite, np.abs(difference), 0.0)
    largest = float(shades.max())
    shades /= largest or 1.0
    shades[~finite & (ours != theirs) & ~(np.isnan(ours) & np.isnan(theirs))] = np.inf
    if not shades.any():
        return None

    def element(row: int, column: int) -> Element:
        values = (number(float(array[row, column])) for array in (ours, theirs))
        apart = number(float(difference[row, column]), 3) if shades[row, column] else "0"
        return Element(index_of(row * stride * columns + column, target.shape), next(values), next(values), apart)

    def row_label(row: int) -> str:
        return ", ".join(map(str, index_of(row * stride, target.shape[:last])))

    def read_out(row: int, column: int) -> str:
        shown = element(row, column)
        return f"{shown.index}: target {shown.target}, golden {shown.golden}, difference {shown.difference}"

    counts, _ = np.histogram(difference[finite] / (largest or 1.0), _BINS, (-1.0, 1.0))
    heat = heat_map(shades, (axes_title(last), f"axis {last}"), row_label, read_out)
    worst = [element(*divmod(place, columns)) for place in _largest(shades.ravel())]
    return Picture(list(target.shape), largest, counts.tolist(), heat, worst, stride > 1)


def _real(values: Array) -> Array:
    return (np.abs(values) if values.dtype.kind == "c" else values).astype(np.float64)


def _largest(sizes: Array) -> list[int]:
    """The places of the largest that are not 0; the earliest among equals."""
    left = sizes.copy()
    places: list[int] = []
    while len(places) < _MOST_LISTED and left[place := int(left.argmax())]:
        places.append(place)
        left[place] = 0.0
    return places
