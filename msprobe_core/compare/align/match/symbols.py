"""Give the tokens and samples of both runs common numbers, which are equal where their contents are."""

import math
from collections.abc import Hashable
from itertools import accumulate
from typing import TypeVar

import numpy as np

from msprobe_core.compare.align.match.repeats import pair_by_repeats
from msprobe_core.compare.align.structure.embedded import embedded_rows
from msprobe_core.compare.align.structure.tokens import Tokens
from msprobe_core.numerics.dtypes import Array
from msprobe_core.numerics.numbering import numbers_of

SAME_DATA = 0.02
"""Rows this close are one row, cast to bfloat16 at worst. Two unrelated rows' sketches are so once in 10⁷."""
_SAME_BITS = 1e-5  # how far apart two sketches of one row can be
_BLOCK = 1 << 22  # distances worked out at once
_T = TypeVar("_T")


def symbols_of(ours: list[Tokens], theirs: list[Tokens]) -> list[Array]:
    """A number from 0 for each token of each batch, those of the target first."""
    batches = ours + theirs
    numbers = _of_ids([batch for batch in ours if batch.are_ids], [batch for batch in theirs if batch.are_ids])
    samples = [batch.content.reshape(batch.real.size, -1) for batch in batches if not batch.are_ids]
    first_sample = numbers.max(initial=-1) + 1
    kinds = {True: numbers, False: first_sample + _clusters(np.concatenate(samples)) if samples else numbers}
    symbols = []
    for batch in batches:
        symbols.append(kinds[batch.are_ids][: batch.real.size].reshape(batch.real.shape))
        kinds[batch.are_ids] = kinds[batch.are_ids][batch.real.size :]
    return symbols


def _of_ids(ours: list[Tokens], theirs: list[Tokens]) -> Array:
    if any(tokens.is_numbered for tokens in ours + theirs):
        found = _NumberedIds(ours, theirs).symbols()
    else:
        found = np.concatenate([np.zeros(0, int), *(tokens.content.ravel() for tokens in ours + theirs)])
    return np.unique(found, return_inverse=True)[1]


class _NumberedIds:
    """Each batch numbers its ids on its own. Each of these numbers is a node, and nodes of one id are joined."""

    def __init__(self, ours: list[Tokens], theirs: list[Tokens]) -> None:
        self._batches, self._split = ours + theirs, len(ours)
        numbers = [numbers_of(tokens.as_recorded) for tokens in self._batches]
        starts = list(accumulate((int(grid.max()) + 1 for grid in numbers), initial=0))
        self._recorded = [grid + start for grid, start in zip(numbers, starts)]
        """The node of each id of each batch, in the shape of the tensor."""
        self._nodes = [tokens.arranged(nodes) for tokens, nodes in zip(self._batches, self._recorded)]
        self._rows = [embedded_rows(tokens.batch, grid) for tokens, grid in zip(self._batches, numbers)]
        self._classes = np.arange(starts[-1])

    def symbols(self) -> Array:
        self._join_known()
        if 0 < self._split < len(self._batches):
            sides = self._join_equal_rows(slice(self._split)), self._join_equal_rows(slice(self._split, None))
            certain = self._classes
            self._join_near_rows(*sides)
            self._join_by_repeats(certain)
        return np.asarray(self._classes[np.concatenate([nodes.ravel() for nodes in self._nodes])])

    def _join_known(self) -> None:
        """Ids that are in clear, and tensors with the same tally."""
        first_with: dict[Hashable, Array] = {}
        twins = [
            first_with.setdefault((tokens.data.totals, tokens.data.tally()), nodes).ravel()
            for tokens, nodes in zip(self._batches, self._recorded)
        ]
        self._join(np.concatenate(twins), np.concatenate([nodes.ravel() for nodes in self._recorded]))
        if clear := [pair for pair in zip(self._batches, self._nodes) if not pair[0].is_numbered]:
            nodes = np.concatenate([nodes.ravel() for _, nodes in clear])
            ids = np.concatenate([tokens.content.ravel() for tokens, _ in clear])
            _, first, inverse = np.unique(ids, return_index=True, return_inverse=True)
            self._join(nodes, nodes[first[inverse]])

    def _join_equal_rows(self, run: slice) -> tuple[Array, Array]:
        """Within one run. Gives its distinct rows, and a node for each."""
        known = [(rows, nodes.ravel()) for rows, nodes in zip(self._rows[run], self._recorded[run]) if rows is not None]
        if not known:
            return np.zeros((0, 5)), np.zeros(0, int)
        every_row, every_node = map(np.concatenate, zip(*known))
        rows, first, inverse = np.unique(every_row, axis=0, return_index=True, return_inverse=True)
        nodes, is_new = every_node[first], np.ones(len(rows), bool)
        self._join(every_node, nodes[inverse.ravel()])
        for gap in range(1, len(rows)):  # the rows are sorted by their first feature
            apart = np.abs(rows[gap:] - rows[:-gap])
            if apart[:, 0].min() > _SAME_BITS:
                break
            is_same = apart.max(axis=1) <= _SAME_BITS
            self._join(nodes[gap:][is_same], nodes[:-gap][is_same])
            is_new[gap:] &= ~is_same
        return rows[is_new], nodes[is_new]

    def _join_near_rows(self, ours: tuple[Array, Array], theirs: tuple[Array, Array]) -> None:
        """Across the runs, for ids that have no partner yet: each of two rows must be the other's nearest."""
        paired = np.intersect1d(*self._symbols_by_run())
        (rows, nodes), (other_rows, other_nodes) = (
            [array[~np.isin(self._classes[side[1]], paired)] for array in side] for side in (ours, theirs)
        )
        if len(rows) and len(other_rows):
            nearest, back = _nearest(rows, other_rows), _nearest(other_rows, rows)
            is_near = np.linalg.norm(rows - other_rows[nearest], axis=1) <= SAME_DATA
            is_pair = is_near & (back[nearest] == np.arange(len(rows)))
            self._join(nodes[is_pair], other_nodes[nearest[is_pair]])

    def _join_by_repeats(self, certain: Array) -> None:
        """Where the embedded rows have failed, start again from the `certain` classes."""
        ours, theirs = map(np.sort, self._symbols_by_run())
        totals = [np.sum([tokens.data.totals for tokens in run], axis=0) for run in self._by_run(self._batches)]
        have_same_ids = all(math.isclose(a, b, rel_tol=1e-12) for a, b in zip(*totals))
        shared = max(np.isin(ours, theirs).mean(), np.isin(theirs, ours).mean())
        if np.array_equal(ours, theirs) if have_same_ids else shared > 0.5:
            return
        rows = [
            [row[real] for tokens, nodes in run for row, real in zip(nodes, tokens.real) if real.any()]
            for run in self._by_run(list(zip(self._batches, self._nodes)))
        ]
        if pairs := list(pair_by_repeats(rows[0], rows[1], have_same_ids)):
            self._classes = certain
            self._join(*map(np.concatenate, zip(*pairs)))

    def _by_run(self, items: list[_T]) -> tuple[list[_T], list[_T]]:
        return items[: self._split], items[self._split :]

    def _symbols_by_run(self) -> tuple[Array, Array]:
        ours, theirs = (np.concatenate([nodes.ravel() for nodes in run]) for run in self._by_run(self._nodes))
        return self._classes[ours], self._classes[theirs]

    def _join(self, first: Array, second: Array) -> None:
        """A class is named by its lowest node."""
        classes = self._classes.copy()
        while not np.array_equal(ours := classes[first], theirs := classes[second]):
            np.minimum.at(classes, np.maximum(ours, theirs), np.minimum(ours, theirs))
            while not np.array_equal(classes, roots := classes[classes]):
                classes = roots
        self._classes = classes


def _nearest(rows: Array, candidates: Array, skips_own: bool = False) -> Array:
    """The index of each row's nearest candidate. `skips_own` is for rows that are the candidates themselves."""
    squares, nearest = (candidates**2).sum(1), np.zeros(len(rows), int)
    for some in np.array_split(np.arange(len(rows)), len(rows) * len(candidates) // _BLOCK + 1):
        distances = squares - 2 * rows[some] @ candidates.T
        if skips_own:
            distances[np.arange(len(some)), some] = np.inf
        nearest[some] = distances.argmin(1)
    return nearest


def _clusters(features: Array) -> Array:
    """A row that occurs once is joined with its nearest, if each is the other's: the runs may differ in dtype."""
    distinct, numbers, counts = np.unique(features, axis=0, return_inverse=True, return_counts=True)
    joined = np.arange(len(distinct))
    if len(distinct) > 1 and (counts == 1).any():
        nearest = _nearest(distinct, distinct, skips_own=True)
        near = ((distinct - distinct[nearest]) ** 2).sum(1) <= SAME_DATA**2 * (distinct**2).sum(1)
        joined = np.where(near & near[nearest] & (nearest[nearest] == joined), np.minimum(joined, nearest), joined)
    return np.asarray(joined[numbers.ravel()])
