"""Find the weights whose rows or columns are those of smaller weights on the other side."""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cache
from itertools import groupby
from typing import Any

import numpy as np

from msprobe_core.checkpoint.findings import FusedRun, Fusion, WeightFinding, Weights
from msprobe_core.checkpoint.measures import line_hashes, narrowest
from msprobe_core.checkpoint.names import module_of, name_distance
from msprobe_core.checkpoint.relations import Relation
from msprobe_core.checkpoint.weights import StoredWeight
from msprobe_core.numerics.grouping import grouped

_Owner = tuple[str, bool]
"""A part, and whether it is transposed."""
_NOBODY: _Owner = ("", False)


def find_fusions(
    wholes: Weights, parts: Weights, is_target: bool, is_deferred: Callable[[StoredWeight], bool]
) -> Iterator[WeightFinding]:
    """What it finds is taken out of both dicts. `is_target` tells whether `wholes` are the target's.

    A whole that `is_deferred` is only taken if it is fused as the matrix of its module is.
    """
    search = _FusionSearch(parts)
    matrices: dict[str, list[_Owner]] = {}
    for name in sorted(wholes, key=lambda name: -len(wholes[name].shape)):  # a bias follows its matrix
        whole = wholes[name]
        axis, owners = 0, search.like_matrix(whole, matrices.get(module_of(name), []))
        if not owners and not is_deferred(whole):
            axis, owners = search.owners(name, whole)
        if owners:
            matrices.setdefault(module_of(name), owners)
            fusion = Fusion(
                name, is_target, axis, tuple(FusedRun(*owner, len([*run])) for owner, run in groupby(owners))
            )
            del wholes[name]
            for part in fusion.parts:
                del parts[part]
            joined = " + ".join(fusion.parts)
            yield WeightFinding(*((name, joined) if is_target else (joined, name)), _describe(fusion), fusion)


class _FusionSearch:
    def __init__(self, parts: Weights) -> None:
        self._parts = parts
        self._hashes = cache(line_hashes)
        self._index = cache(self._by_first_line)
        self._samples = list({part.dtype: part for part in parts.values()}.values())
        """One part of each dtype."""
        self._by_module = grouped(parts, module_of)

    def owners(self, name: str, whole: StoredWeight) -> tuple[int, list[_Owner]]:
        """An axis, and the owner of each slice across it; no owners if it holds no part."""
        views = [(axis, whole) for axis in range(len(whole.shape))] if whole.size else []
        if len(whole.shape) == 3 and (rows := whole.reshaped((math.prod(whole.shape[:2]), whole.shape[2]))):
            views.append((0, rows))  # the matrices of all experts, stacked
        found = (0, list[_Owner]())
        for axis, view in views:
            owners = self._owners_along(name, view, axis)
            if _NOBODY not in owners:
                return axis, owners
            if not found[1] and set(owners) != {_NOBODY}:
                found = axis, owners
        return found

    def like_matrix(self, whole: StoredWeight, matrix_owners: list[_Owner]) -> list[_Owner]:
        """The owners of a vector if it is fused as the matrix of its module is. Its values alone may repeat."""
        if whole.shape != (len(matrix_owners),):
            return []
        places = defaultdict(list)
        for place, (matrix, _) in enumerate(matrix_owners):
            places[matrix].append(place)
        owners = [_NOBODY] * whole.size
        for matrix, own_places in places.items():
            names = [name for name in self._by_module[module_of(matrix)] if self._is_at(name, whole, own_places)]
            if not names:
                return []
            for place in own_places:
                owners[place] = (names[0], False)
        return owners

    def _is_at(self, name: str, whole: StoredWeight, places: list[int]) -> bool:
        part = self._parts.get(name)
        if part is None or part.shape != (len(places),):
            return False
        dtype = narrowest(whole, part)
        return np.array_equal(self._hashes(whole, dtype)[0][places], self._hashes(part, dtype)[0])

    def _owners_along(self, name: str, whole: StoredWeight, axis: int) -> list[_Owner]:
        owners = [_NOBODY] * whole.shape[axis]
        claimed = set()
        for sample in self._samples:
            dtype = narrowest(whole, sample)
            index = self._index(whole.size // whole.shape[axis], sample.dtype, dtype)
            lines = self._hashes(whole, dtype)[axis].tolist() if index else []
            places = defaultdict(list)
            for place, line in enumerate(lines):
                places[line].append(place)
            candidates = [candidate for line in places for candidate in index.get(line, ())]
            candidates.sort(key=lambda candidate: name_distance(name, candidate[0]))
            for find in (_block, _scattered):
                for other, along in candidates:
                    if other in self._parts and other not in claimed and self._parts[other].size < whole.size:
                        for place in find(self._hashes(self._parts[other], dtype)[along].tolist(), places, owners):
                            owners[place] = (other, along != axis)
                            claimed.add(other)
        return owners

    def _by_first_line(
        self, width: int, stored: np.dtype[Any], rounded: np.dtype[Any]
    ) -> dict[int, list[tuple[str, int]]]:
        """The parts of one dtype, each with an axis across which its slices have `width` elements."""
        index = defaultdict(list)
        for name, part in self._parts.items():
            for along, count in enumerate(part.shape):
                if part.dtype == stored and part.size == count * width > 0:
                    index[int(self._hashes(part, rounded)[along][0])].append((name, along))
        return index


def _block(lines: list[int], places: dict[int, list[int]], owners: list[_Owner]) -> list[int]:
    """The first free neighbouring places that hold `lines`, if there are such."""
    for start in places.get(lines[0], ()):
        if all(_holds(places.get(line, []), at) and owners[at] == _NOBODY for at, line in enumerate(lines, start)):
            return list(range(start, start + len(lines)))
    return []


def _holds(places: list[int], place: int) -> bool:
    at = bisect_left(places, place)
    return at < len(places) and places[at] == place


def _scattered(lines: list[int], places: dict[int, list[int]], owners: list[_Owner]) -> list[int]:
    """The first free places that hold `lines` in their order, if there are such."""
    found = [-1]
    for line in lines:
        equal = places.get(line, [])
        later = (equal[at] for at in range(bisect_left(equal, found[-1] + 1), len(equal)))
        if (place := next((place for place in later if owners[place] == _NOBODY), None)) is None:
            return []
        found.append(place)
    return found[1:]


def _describe(fusion: Fusion) -> Relation:
    side, axis = "golden" if fusion.is_target else "target", fusion.axis
    runs = [f"{run.part} (transposed)" if run.is_transposed else run.part for run in fusion.runs if run.part]
    labels = list(dict.fromkeys(runs))
    listed = ", ".join(labels) if len(labels) <= 4 else f"{', '.join(labels[:3])} and {len(labels) - 3} more"
    how = f"{'interleaves' if len(runs) > len(labels) else 'joins'} the {side} {listed} along axis {axis}"
    if not (unknown := sum(run.length for run in fusion.runs if not run.part)):
        return Relation("fused", f"it {how}")
    total = sum(run.length for run in fusion.runs)
    rest = f"{unknown} of its {total} slices along axis {axis} are in no {side} weight"
    if len(labels) == 1:
        return Relation("resized", f"it holds the {side} {labels[0]}, and {rest}")
    return Relation("differs", f"it {how}, but {rest}")
