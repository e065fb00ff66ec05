"""The difference between two arrays, element by element: a heat map, the worst elements and a histogram.

Every element is read, a tile at a time, so that a tensor of any size needs little memory.
"""

from collections.abc import Iterator
from typing import NamedTuple

import msgspec
import numpy as np

from msprobe_core.numerics.dtypes import Array
from msprobe_core.numerics.masks import FILL
from msprobe_core.numerics.pairwise import release_pages
from msprobe_core.report.html.heat_map import LARGE, Blocks, BlockScan
from msprobe_core.report.html.run_data import rounded

_BINS = 41  # odd, so that no difference at all has a bar of its own
_TILE = 1 << 17  # elements
_MOST_MAPPED = 1 << 24  # bytes
_MOST_LISTED = 10_000
_LISTED_OF_MORE = 1000  # where the wrong elements are too many to list them all
_LISTED_OF_NONE = 5
_SPELLINGS = {"nan": "NaN", "inf": "Infinity", "-inf": "-Infinity"}  # JSON has none; JavaScript reads these


class ElementLimit(NamedTuple):
    """An element is wrong if it is off by more than `share` of the golden one, and by more than `least`."""

    share: float
    least: float


class Elements(msgspec.Struct):
    at: list[int]
    """Flat indices."""
    target: list[float | str]
    golden: list[float | str]
    difference: list[float | str]


class Picture(msgspec.Struct):
    """Of target minus golden, seen as a matrix whose columns are the axis `last`."""

    shape: list[int]
    last: int
    largest: float
    """The largest finite difference: the histogram reaches this far on both sides of zero."""
    counts: list[int]
    blocks: Blocks
    cells: Elements
    worst: Elements
    """The wrong elements, the worst first; if there are none, those that differ most."""
    limit: ElementLimit | None
    wrong: int


class ArrayPair:
    """Two arrays with the same axes longer than 1. `scale` divides the target.

    If both are `masked`, one fill value is as good as another.
    """

    def __init__(self, target: Array, golden: Array, scale: float = 1.0, masked: bool = False) -> None:
        self._shape, self._scale, self._masked = target.shape, scale, masked
        self._last = max((axis for axis, size in enumerate(target.shape) if size > 1), default=0)
        self._columns = target.shape[self._last] if target.ndim else 1
        self._target, self._golden = (array.reshape(-1, self._columns) for array in (target, golden))

    def typical_size(self) -> float:
        """The median size of the golden elements other than 0, from a sample."""
        places = np.random.default_rng(0).integers(self._golden.size, size=1024)
        sample = _real(_gathered(self._golden, places))
        sizes = np.abs(sample[np.isfinite(sample) & (sample != 0) & ~(self._masked & (sample <= FILL))])
        return float(np.median(sizes)) if sizes.size else 0.0

    def picture(self, limit: ElementLimit | None = None, most: tuple[int, int] = LARGE) -> Picture | None:
        """None if they are equal. Without a `limit`, no element is called wrong."""
        scan, largest, wrong, differs = BlockScan(self._target.shape, most), 0.0, 0, False
        for top, left, golden, _, sizes in self._tiles():
            scan.add(sizes, top, left)
            largest = max(largest, float(sizes.max(initial=0.0, where=sizes < np.inf)))
            wrong += int(np.count_nonzero(_are_wrong(sizes, golden, limit))) if limit else 0
            differs = differs or bool(sizes.any())
        if not differs:
            return None
        listed = _LISTED_OF_MORE if wrong > _MOST_LISTED else wrong or _LISTED_OF_NONE
        counts, places = self._count_and_list(largest, limit if wrong else None, listed)
        blocks = scan.blocks()
        cells, worst = self._elements(np.array(blocks.at)), self._elements(places)
        return Picture(list(self._shape), self._last, largest, counts.tolist(), blocks, cells, worst, limit, wrong)

    def _count_and_list(self, largest: float, limit: ElementLimit | None, most: int) -> tuple[Array, Array]:
        """The histogram, and the places of the worst elements: the earliest among equals."""
        counts, places, worst = np.zeros(_BINS, int), np.zeros(0, int), np.zeros(0)
        for top, left, golden, difference, sizes in self._tiles():
            bins = (difference[np.isfinite(difference)] / (largest or 1.0) + 1) * (_BINS / 2)
            counts += np.bincount(np.minimum(bins.astype(int), _BINS - 1), minlength=_BINS)
            is_worse = sizes > (worst[-1] if len(worst) == most else 0.0)
            if limit:
                is_worse &= _are_wrong(sizes, golden, limit)
            if np.count_nonzero(is_worse) > most:  # sorting a whole tile would take longer than all the rest
                is_worse &= sizes >= np.partition(sizes[is_worse], -most)[-most]
            rows, columns = np.nonzero(is_worse)
            places = np.append(places, (top + rows) * self._columns + left + columns)
            worst = np.append(worst, sizes[rows, columns])
            order = np.argsort(-worst, kind="stable")[:most]
            places, worst = places[order], worst[order]
        return counts, places

    def _tiles(self) -> Iterator[tuple[int, int, Array, Array, Array]]:
        """Each tile's first row and column, its golden values, its differences, and their sizes."""
        height = max(1, _TILE // self._columns)
        for top in range(0, len(self._target), height):
            for left in range(0, self._columns, _TILE):
                tile = np.s_[top : top + height, left : left + _TILE]
                _, golden, difference = values = self._values(self._target[tile], self._golden[tile])
                sizes = np.abs(difference)
                if not np.isfinite(sizes).all():
                    sizes[~np.isfinite(sizes)] = np.inf
                    sizes[(values[0] == golden) | (np.isnan(values[0]) & np.isnan(golden))] = 0.0
                yield top, left, golden, difference, sizes
                release_pages(self._target)
                release_pages(self._golden)

    def _values(self, target: Array, golden: Array) -> tuple[Array, Array, Array]:
        ours, theirs = _real(target), _real(golden)
        with np.errstate(all="ignore"):
            ours /= self._scale
            difference = ours - theirs
        if self._masked:
            difference[(ours <= FILL) & (theirs <= FILL)] = 0.0
        return ours, theirs, difference

    def _elements(self, places: Array) -> Elements:
        ours, theirs, difference = self._values(_gathered(self._target, places), _gathered(self._golden, places))
        difference[(ours == theirs) | (np.isnan(ours) & np.isnan(theirs))] = 0.0
        return Elements(places.tolist(), _for_json(ours, 6), _for_json(theirs, 6), _for_json(difference, 3))


def _gathered(matrix: Array, places: Array) -> Array:
    """Reading one element of a mapped file can bring in megabytes, so a large one's pages are released on the way."""
    parts = []
    for some in np.array_split(places, 1 + min(len(places), matrix.nbytes // _MOST_MAPPED)):
        parts.append(matrix[np.divmod(some, matrix.shape[1])])
        release_pages(matrix)
    return np.concatenate(parts)


def _are_wrong(sizes: Array, golden: Array, limit: ElementLimit) -> Array:
    with np.errstate(all="ignore"):
        return np.asarray((sizes > np.maximum(limit.share * np.abs(golden), limit.least)) | (sizes == np.inf))


def _real(values: Array) -> Array:
    return (np.abs(values) if values.dtype.kind == "c" else values).astype(np.float64)


def _for_json(values: Array, digits: int) -> list[float | str]:
    shown: list[float | str] = rounded(values, digits).tolist()
    for place in np.flatnonzero(~np.isfinite(values)):
        shown[place] = _SPELLINGS[str(values[place])]
    return shown
