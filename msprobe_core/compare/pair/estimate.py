"""The difference that the summaries of two tensors show: from their fingerprints, else from the four statistics."""

import math
from typing import Literal

from msgspec import Struct

from msprobe_core.dump.records import Leaf
from msprobe_core.numerics import fingerprint
from msprobe_core.numerics.masks import FILL
from msprobe_core.numerics.numbering import estimate_differing

Method = Literal["tensors", "sketches", "fingerprints", "statistics"]
Relation = Literal["", "layout", "shape", "nonfinite", "mask", "unknown"]

_UNMASKED_SHARE = 0.01  # of a masked tensor's norm, at most: scores of 100 beside the mildest fill value
_REPEATED = 1e-2  # a tensor and its repetition have the same statistics, up to the rounding of bfloat16
_UNRELATED = 0.5  # two tensors in different orders are about √2 apart
_SUMMATION = 1e-13  # what the order of a float64 sum changes in a mean or norm


class Rows(Struct, frozen=True, gc=False):
    """The errors of the rows of a tensor, such as its tokens."""

    worst: float
    typical: float
    place: tuple[int, ...]
    """The index of the worst."""
    padding_differs: bool
    """Whether padded positions differ, and were left out of every error."""
    gross: float = 0.0
    """The worst, if small rows are held against the mean row and not the typical one, which may be near zero."""
    are_many: bool = False
    """Whether there are enough rows for their errors together to scatter little."""


class Difference(Struct, frozen=True, gc=False):
    error: float
    """‖target - golden‖ over the larger of their norms, so at most 2; 1 where they cannot be subtracted."""
    method: Method
    relation: Relation = ""
    """`layout`: the axes differ, and only the statistics were compared. `shape`: the sizes differ. `nonfinite`: NaN or
    Inf is in one only. `mask`: other positions are masked. `unknown`: the values are absent, or swamped by a mask."""
    rows: Rows | None = None
    without_padding: "Difference | None" = None
    """If padded positions add to the error, though too little to be left out on that evidence alone."""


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
        return _broadcast(target, golden, scale) or Difference(1.0, "statistics", "shape")
    low, other_low = a.min, b.min
    if low is None or other_low is None or a.max is None or b.max is None:
        unequal = a.md5 != b.md5 and None not in (a.md5, b.md5)
        return Difference(1.0, "statistics") if unequal else Difference(0.0, "statistics", "unknown")
    ordinary = low > FILL and other_low > FILL and a.max < math.inf and b.max < math.inf
    if not ordinary and (special := _special(target, golden, scale)) is not None:
        return special
    if a.tally and b.tally and (same_shape or a.tally == b.tally or _axes(target) == _axes(golden)):
        differing = max(estimate_differing(a.tally, b.tally), float((a.max, a.min) != (b.max, b.min)))
        return Difference(min(math.sqrt(differing / target.size), 1.0), "fingerprints")
    ours, theirs = a.fingerprint, b.fingerprint
    if not ours or not theirs:
        return _from_statistics(target, golden, scale)
    if a is b and scale == 1 and math.isfinite(a.mean or 0.0):
        return _SAME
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
    error = max(error, abs(norm - other_norm) / largest, means * math.sqrt(math.prod(a.shape)) / largest)
    return Difference(min(error, 2.0) if error > _SUMMATION else _bits(target, golden), "fingerprints")


def _broadcast(target: Leaf, golden: Leaf, scale: float) -> Difference | None:
    """The difference of two tensors of which one may repeat the other along some axes; None if it does not."""
    small, large = sorted((target, golden), key=lambda leaf: leaf.size)
    if not small.size or any(
        a not in (1, b) for a, b in zip(small.shape[::-1], [*large.shape[::-1], *[1] * len(small.shape)])
    ):
        return None
    shares = [leaf.tensor.masked.fills / leaf.size if leaf.tensor.masked else 0.0 for leaf in (target, golden)]
    sizes = [unmasked_norm(leaf) / math.sqrt(leaf.size) / by for leaf, by in ((target, scale), (golden, 1.0))]
    highs = [(leaf.statistics[0] or 0.0) / by for leaf, by in ((target, scale), (golden, 1.0))]
    error = max(
        abs(a - b) / (max(abs(a), abs(b), least) or 1.0)
        for (a, b), least in ((shares, 0.0), (sizes, 0.0), (highs, sizes[0]))
    )
    return Difference(error, "statistics", "layout") if error < _REPEATED else None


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
        # mindstudio-probe sums in float32, with an error that grows with the size; we sum in float64.
        error = max(0.0, error - min(1e-2, 3e-7 + 1e-9 * target.size))
    relation: Relation = "" if _axes(target) == _axes(golden) else "layout"
    return Difference(min(error, 2.0) or _bits(target, golden), "statistics", relation)


def is_masked(leaf: Leaf) -> bool:
    """Whether its lowest values are a mask's fill: far below the rest, and -inf, a power of ten or a dtype's limit."""
    low, high = leaf.tensor.min, leaf.tensor.max
    if low is None or high is None or not low <= FILL or not leaf.is_float:
        return False
    is_customary = low == -math.inf or any(
        abs(log - round(log)) < 0.02 for log in (math.log10(-low), math.log2(-low), math.log10(-low / 2))
    )
    return is_customary and (leaf.tensor.masked is not None or abs(high) < -low / 20 or (high == low and leaf.size > 1))


def unmasked_norm(leaf: Leaf) -> float:
    """Without a mask's fill values. Where the dump does not give that, it is guessed from the largest element."""
    if (leaf.tensor.min or 0.0) > FILL or not is_masked(leaf):
        return leaf.norm
    if leaf.tensor.masked is not None:
        return leaf.tensor.masked.norm
    high, low = leaf.statistics[0] or 0.0, leaf.statistics[1] or 0.0
    if low > FILL:
        return leaf.norm
    return abs(high) * math.sqrt(leaf.size) / 3 if high > FILL else 0.0


def _special(target: Leaf, golden: Leaf, scale: float) -> Difference | None:
    """The difference of two tensors of which one has NaN, Inf or a mask's fill value; None if it is the usual one."""
    method: Method = "fingerprints" if target.fingerprint else "statistics"
    if not (is_masked(target) and is_masked(golden)):
        return None if _same_counts(target, golden) else Difference(1.0, method, "nonfinite")
    # The fill values may differ. The places that they fill must not, and the rest is measured without them.
    ours, theirs, same_axes = target.tensor.masked, golden.tensor.masked, _axes(target) == _axes(golden)
    if ours and theirs:
        moved = fingerprint.distance(ours.where, ours.fills**0.5, theirs.where, theirs.fills**0.5)
        if ours.fills != theirs.fills or (moved > 0.1 and same_axes):
            return Difference(
                max(moved, abs(ours.fills - theirs.fills) ** 0.5) / max(ours.fills, theirs.fills) ** 0.5, method, "mask"
            )
        norm, largest = ours.norm / scale, max(ours.norm / scale, theirs.norm) or 1.0
        apart = fingerprint.distance(ours.fingerprint, norm, theirs.fingerprint, theirs.norm) if moved <= 0.1 else 0.0
        return Difference(max(apart, abs(norm - theirs.norm)) / largest, method, "" if moved <= 0.1 else "layout")
    if target.nonfinite and golden.nonfinite:
        return None if _same_counts(target, golden) else Difference(1.0, method, "mask")
    if target.fingerprint and golden.fingerprint and same_axes and not (target.nonfinite or golden.nonfinite):
        moved = fingerprint.distance(target.fingerprint, 1.0, golden.fingerprint, 1.0)
        if moved > _UNMASKED_SHARE:
            return Difference(moved, method, "mask")
    high, other_high = (max(leaf.tensor.max or 0.0, FILL) / by for leaf, by in ((target, scale), (golden, 1.0)))
    return Difference(abs(high - other_high) / max(abs(high), abs(other_high), 1.0), "statistics", "unknown")


def _same_counts(target: Leaf, golden: Leaf) -> bool:
    ours, theirs = target.tensor.nonfinite, golden.tensor.nonfinite
    if ours and theirs:
        return ours == theirs
    return target.nonfinite == golden.nonfinite or "nan" in target.nonfinite & golden.nonfinite
