"""Which elements of two tensors of integers differ, as far as the dumps tell."""

from typing import NamedTuple

import numpy as np

from msprobe_core.dump.records import Dump, Leaf
from msprobe_core.numerics.dtypes import Array
from msprobe_core.numerics.numbering import estimate_differing, unequal_numbers


class Mismatch(NamedTuple):
    differing: int
    places: Array
    """True for the elements that differ. Unless it is exact, there may be more."""
    is_exact: bool


def mismatch_of(target: Dump, ours: Leaf, golden: Dump, theirs: Leaf) -> Mismatch | None:
    """None unless both dumps have the tensor's values or its tally."""
    if ours.size != theirs.size:
        return None
    values, other_values = target.values(ours), golden.values(theirs)
    if values is not None and other_values is not None:
        places = np.atleast_1d(values != other_values.reshape(values.shape))
        return Mismatch(int(places.sum()), places, True)
    tally, other_tally = target.tally(ours), golden.tally(theirs)
    if tally is None or other_tally is None:
        return None
    numbers, other_numbers = target.numbers(ours), golden.numbers(theirs)
    places = np.zeros(ours.shape or 1, bool)
    if numbers is not None and other_numbers is not None:
        places = np.atleast_1d(unequal_numbers(numbers, other_numbers))
    known = int(places.sum())
    if tally == other_tally and not known and ours.statistics[:2] == theirs.statistics[:2]:
        return Mismatch(0, places, True)
    estimate = min(round(estimate_differing(tally, other_tally)), ours.size)
    return Mismatch(max(estimate if estimate > 2 * known else known, 1), places, False)
