"""Match sequences by where their tokens repeat. Embedded rows do not match if the embedding is at fault."""

from collections.abc import Iterator

import numpy as np

from msprobe_core.numerics.dtypes import Array

_TELLING = 4  # repeats at the same distances, which unrelated texts do not have


def pair_by_repeats(ours: list[Array], theirs: list[Array], have_same_ids: bool) -> Iterator[tuple[Array, Array]]:
    """The common beginnings of sequences, of which one repeats its tokens as the other does, as far as it goes.

    Where the runs are known to have the same ids, the order of the sequences decides among those that look alike.
    """
    patterns = np.full((len(theirs), max(map(len, ours + theirs))), -1, np.int32)
    for pattern, sequence in zip(patterns, theirs):
        pattern[: len(sequence)] = _distances(sequence)
    lengths, is_free = np.array([len(sequence) for sequence in theirs]), np.ones(len(theirs), bool)
    for sequence in sorted(ours, key=len, reverse=True):
        own, others = _distances(sequence), patterns[:, : len(sequence)]
        fits = is_free & ((others == own) | (others < 0)).all(axis=1)
        fits &= lengths == len(sequence) if have_same_ids else (others > 1).sum(axis=1) >= _TELLING
        if fits.any():
            found = int(fits.argmax())
            is_free[found] = False
            yield sequence[: lengths[found]], theirs[found][: len(sequence)]


def _distances(sequence: Array) -> Array:
    """For each token, how far back it last occurred; 0 for its first appearance."""
    order = np.argsort(sequence, kind="stable")
    distances = np.zeros(len(sequence), np.int32)
    distances[order[1:]] = np.where(np.diff(sequence[order]) == 0, np.diff(order), 0)
    return distances
