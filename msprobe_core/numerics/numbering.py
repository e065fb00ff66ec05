"""Integers that may be token ids, described without their values. The tally belongs to the dump format.

Their numbers show which elements are equal. The tally shows whether two tensors are equal, and about how many differ.
"""

import numpy as np

from msprobe_core.numerics.dtypes import Array

NUMBER = np.dtype("<u2")
_COUNT = np.dtype(">u4")


def numbers_of(values: Array) -> Array:
    """Each value's number, counted from 0 in the order in which the values first appear."""
    _, first, inverse = np.unique(values.ravel(), return_index=True, return_inverse=True)
    return np.asarray(np.argsort(np.argsort(first))[inverse].reshape(values.shape))


def tally_of(values: Array) -> bytes:
    """For each of sixteen bits of a hash of an element and its place, how many elements have it set."""
    mixed = values.ravel().astype(np.int64).view(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    mixed += np.arange(values.size, dtype=np.uint64)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed = (mixed ^ (mixed >> np.uint64(shift))) * np.uint64(factor)
    bits = np.unpackbits((mixed >> np.uint64(48)).astype(">u2").view(np.uint8)).reshape(-1, 16)
    return bits.sum(axis=0).astype(_COUNT).tobytes()


def estimate_differing(tally: bytes, other: bytes) -> float:
    """How many elements differ, mostly within a factor of two. Each moves each count by one, half of the time."""
    apart = np.frombuffer(tally, _COUNT).astype(np.float64) - np.frombuffer(other, _COUNT)
    return 2 * float(np.mean(apart**2))


def unequal_numbers(ours: Array, theirs: Array) -> Array:
    """The fewest elements that must differ, however the numbers of one tensor correspond to those of the other."""
    found = [_off_the_majority(ours.ravel(), theirs.ravel()), _off_the_majority(theirs.ravel(), ours.ravel())]
    return max(found, key=np.count_nonzero).reshape(ours.shape)


def _off_the_majority(ours: Array, theirs: Array) -> Array:
    """True where the other tensor has another number than in most places that have this element's number."""
    pairs, counts = np.unique(np.stack([ours, theirs]).astype(np.int64), axis=1, return_counts=True)
    pairs = pairs[:, np.lexsort((-counts, pairs[0]))]
    numbers, commonest = np.unique(pairs[0], return_index=True)
    return np.asarray(pairs[1, commonest][np.searchsorted(numbers, ours)] != theirs)
