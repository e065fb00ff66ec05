"""The difference that the summaries of two tensors show: from their fingerprints, else from the four statistics."""

import math
from typing import Literal, NamedTuple

from msprobe_core.dump.records import Leaf
from msprobe_core.numerics import fingerprint

Method = Literal["tensors", "fingerprints", "statistics"]
Relation = Literal["", "layout", "shape", "nonfinite", "mask", "unknown"]

_MASK = -1e4  # the mildest fill value in common use; no activation that is not a mask lies this low on one side only
_UNMASKED_SHARE = 0.01  # of a masked tensor's norm, at most: scores of 100 beside the mildest fill value
_UNRELATED = 0.5  # two tensors in different orders are about √2 apart
_SUMMATION = 1e-13  # what the order of a float64 sum changes in a mean or norm


class Difference(NamedTuple):
    error: float
    """‖target - golden‖ over the larger of their norms, so at most 2; 1 where they cannot be subtracted."""
    method: Method
    relation: Relation = ""
    """`layout`: the axes differ, and only the statistics were compared. `shape`: the sizes differ. `nonfinite`: NaN or
    Inf is in one only. `mask`: fill values swamp the rest. `unknown`: there are no values to compare."""


_SAME = Difference(0.0, "fingerprints")


def statistics_error(target: Leaf, golden: Leaf, scale: float = 1.0) -> float | None:
    """An error that no reordering of the elements changes; None without statistics."""
    ours, theirs = target.statistics, golden.statistics
    known = [
        (place, a / scale, b)
        for place, (a, b) in enumerate(zip(ours, theirs))
        if a is not None and b is not None and math.isfinite(a) and math.isfinite(b)
    ]
    if not known:
        return None
    extreme = max(max(abs(a), abs(b)) for place, a, b in known if place < 3 or len(known) == 1)
    norm = max(target.norm / scale, golden.norm)
    units = (extreme, extreme, norm / math.sqrt(target.size or 1) or extreme, norm)
    return max(abs(abs(a) - abs(b) if place == 3 else a - b) / (units[place] or 1.0) for place, a, b in known)


def estimate(target: Leaf, golden: Leaf, scale: float = 1.0) -> Difference:
    """The difference that the summaries show. `scale` divides the target."""
    a, b = target.tensor, golden.tensor
    same_shape = a.shape == b.shape
    if not same_shape and target.size != golden.size:
        return Difference(1.0, "statistics", "shape")
    low, other_low = a.min, b.min
    if low is None or other_low is None or a.max is None or b.max is None:
        unequal = a.md5 != b.md5 and None not in (a.md5, b.md5)
        return Difference(1.0, "statistics") if unequal else Difference(0.0, "statistics", "unknown")
    ordinary = low > _MASK and other_low > _MASK and a.max < math.inf and b.max < math.inf
    if not ordinary and (special := _special(target, golden)) is not None:
        return special
    if low is False and other_low is False and _is_inverted(target, golden):
        return Difference(0.0, "statistics", "mask")
    ours, theirs = a.fingerprint, b.fingerprint
    if not ours or not theirs:
        return _from_statistics(target, golden, scale)
    finite, other_finite = a.finite or a, b.finite or b
    norm, other_norm = target.norm / scale, golden.norm
    means = abs((finite.mean or 0.0) / scale - (other_finite.mean or 0.0))
    if ours == theirs and norm == other_norm and not means and a.md5 == b.md5:
        return _SAME
    largest = max(norm, other_norm) or 1.0
    error = fingerprint.distance(ours, norm, theirs, other_norm) / largest
    if not same_shape and error > _UNRELATED and _axes(target) != _axes(golden):
        return Difference(statistics_error(target, golden, scale) or 0.0, "statistics", "layout")
    # The norms and the means bound the true error from below, whatever the projections happen to miss.
    error = max(error, abs(norm - other_norm) / largest, means * math.sqrt(target.size) / largest)
    return Difference(min(error, 2.0) if error > _SUMMATION else _bits(target, golden), "fingerprints")


def _is_inverted(target: Leaf, golden: Leaf) -> bool:
    """Some ops take a mask of what to keep, and others of what to drop. A wrong one shows where it is applied."""
    share, other_share = target.tensor.mean, golden.tensor.mean
    return bool(share and other_share and share != other_share and math.isclose(share + other_share, 1))


def _axes(leaf: Leaf) -> list[int]:
    return [size for size in leaf.tensor.shape if size != 1]


def _bits(target: Leaf, golden: Leaf) -> float:
    """The least error there is, if checksums show one that the summaries do not."""
    ours, theirs = target.md5, golden.md5
    comparable = ours and theirs and len(str(ours)) == len(str(theirs)) and target.dtype == golden.dtype
    return _SUMMATION if comparable and ours != theirs else 0.0


def _from_statistics(target: Leaf, golden: Leaf, scale: float) -> Difference:
    error = statistics_error(target, golden, scale) or 0.0
    if bool(target.fingerprint) != bool(golden.fingerprint):
        # The peer sums in float32, with an error that grows with the size; ours has none to cancel it.
        error = max(0.0, error - min(1e-2, 3e-7 + 1e-9 * target.size))
    relation: Relation = "" if _axes(target) == _axes(golden) else "layout"
    return Difference(min(error, 2.0) or _bits(target, golden), "statistics", relation)


def is_masked(leaf: Leaf) -> bool:
    low, high = leaf.tensor.min, leaf.tensor.max
    if low is None or high is None or not low <= 0.99 * _MASK:
        return False
    return abs(high) < -low / 20 or (high == low and leaf.size > 1)


def _special(target: Leaf, golden: Leaf) -> Difference | None:
    """The difference of two tensors of which one has NaN, Inf or a mask's fill value; None if it is the usual one."""
    method: Method = "fingerprints" if target.fingerprint else "statistics"
    if is_masked(target) and is_masked(golden):
        infinite = [bool(leaf.nonfinite) for leaf in (target, golden)]
        if infinite == [True, True]:
            return None if _same_counts(target, golden) else Difference(1.0, method, "nonfinite")
        if any(infinite):
            return Difference(0.0, method, "mask")
        # The fill values may differ; the places that they fill must not.
        ours, theirs = target.fingerprint, golden.fingerprint
        if ours and theirs and _axes(target) == _axes(golden):
            apart = fingerprint.distance(ours, 1.0, theirs, 1.0)
            return Difference(apart if apart > _UNMASKED_SHARE else 0.0, method, "mask")
        return Difference(0.0, method, "mask")
    return None if _same_counts(target, golden) else Difference(1.0, method, "nonfinite")


def _same_counts(target: Leaf, golden: Leaf) -> bool:
    ours, theirs = target.tensor.nonfinite, golden.tensor.nonfinite
    if ours and theirs:
        return ours == theirs
    return target.nonfinite == golden.nonfinite or "nan" in target.nonfinite & golden.nonfinite
