"""Say how a weight relates to its counterpart: equal, cast, transposed, permuted and so on."""

from itertools import accumulate
from operator import mul
from typing import Literal, NamedTuple, get_args

import numpy as np

from msprobe_core.checkpoint.grids import quantised_weight
from msprobe_core.checkpoint.measures import (
    WeightDifference,
    difference,
    is_rounded,
    line_hashes,
    narrowest,
    unordered_hash,
)
from msprobe_core.checkpoint.quantised import is_quantised_from, quantisation_of
from msprobe_core.checkpoint.weights import StoredWeight
from msprobe_core.numerics.axes import fitting_orders
from msprobe_core.numerics.dtypes import is_float, numpy_dtype, roundoff

Fault = Literal["missing", "differs", "misplaced", "inconsistent", "transposed", "permuted", "resized", "extra"]
Status = Fault | Literal["fused", "reshaped", "cast", "tied", "renamed", "equal"]
FAULTS = get_args(Fault)
WORST_FIRST = (*FAULTS, *get_args(get_args(Status)[1]))


class Relation(NamedTuple):
    status: Status
    detail: str = ""
    measured: WeightDifference | None = None
    """Of the two as they are stored; None if their shapes differ."""


def relate(target: StoredWeight, golden: StoredWeight) -> Relation:
    measured = difference(target, golden) if target.shape == golden.shape else None
    if measured and (cast := same_values(target, golden, measured)) is not None:
        return Relation("cast" if cast else "equal", cast, measured)
    rearranged = target.size == golden.size and (measured is None or _has_equal_norms(target, golden, measured))
    found = _rearrangement(target, golden) if rearranged else None
    status, detail = found or _quantisation(target, golden, measured) or _change(target, golden, measured)
    return Relation(status, detail, measured)


def same_values(target: StoredWeight, golden: StoredWeight, measured: WeightDifference | None = None) -> str | None:
    """None unless two weights of one shape are equal but for a cast; then the cast in words, or nothing."""
    measured, dtype = measured or difference(target, golden), narrowest(target, golden)
    ours, theirs = _precision(target), _precision(golden)
    cast = f"it is {ours} here and {theirs} in the golden checkpoint" if ours != theirs else ""
    if measured.is_zero:
        return cast
    if measured.nonfinite or not (is_float(target.dtype.name) and is_float(golden.dtype.name)):
        return None  # integers are indices, which no cast may change
    if is_quantised_from(target, golden, measured) or is_quantised_from(golden, target, measured):
        return cast
    if cast and measured.largest_relative <= roundoff(dtype.name):
        return cast
    for narrow in dict.fromkeys([dtype, numpy_dtype("bfloat16"), numpy_dtype("float16")]):
        if measured.relative <= 2 * roundoff(narrow.name) and is_rounded(target, golden, narrow):
            return cast if cast and narrow == dtype else f"one of the two was rounded to {narrow}"
    return None


def _quantisation(
    target: StoredWeight, golden: StoredWeight, measured: WeightDifference | None
) -> tuple[Status, str] | None:
    quantised = quantised_weight(target, golden) if measured and not measured.nonfinite else None
    if quantised is None:
        return None
    is_sound, detail = quantised.judged(quantised.fidelity())
    if is_sound and (quantisation_of(target) or quantisation_of(golden)):
        return None  # its scales are known, and it has failed the exact test
    return "cast" if is_sound else "differs", detail


def _precision(weight: StoredWeight) -> str:
    source = quantisation_of(weight)
    return f"{source.stored.dtype} with scales" if source else weight.dtype.name


def _has_equal_norms(target: StoredWeight, golden: StoredWeight, measured: WeightDifference) -> bool:
    tolerance = 1e-9
    if target.dtype != golden.dtype:
        tolerance += roundoff(narrowest(target, golden).name)
    return abs(measured.target_norm - measured.golden_norm) <= tolerance * measured.golden_norm


def _rearrangement(target: StoredWeight, golden: StoredWeight) -> tuple[Status, str] | None:
    ours, theirs = target.squeezed(), golden.squeezed()
    if target.shape != golden.shape and (reshaped := _reshaping(target, golden)):
        return reshaped
    turned = {axes: ours.with_axes(axes) for axes in fitting_orders(ours.shape, theirs.shape)}
    for axes, weight in turned.items():
        if list(axes) != sorted(axes) and same_values(weight, theirs) is not None:
            order = "transpose" if len(axes) == 2 else f"weight with the axes {list(map(int, np.argsort(axes)))}"
            return "transposed", f"it is the golden {order}"
    dtype = narrowest(target, golden)
    expected = line_hashes(theirs, dtype) if turned else []
    for axes, weight in turned.items():
        for axis, (found, wanted) in enumerate(zip(line_hashes(weight, dtype), expected)):
            if (moved := np.flatnonzero(found != wanted)).size and (np.sort(found) == np.sort(wanted)).all():
                lines = {(1, 0): "elements", (2, 0): "rows", (2, 1): "columns"}.get((len(axes), axis))
                source = int((wanted == found[moved[0]]).argmax())
                before = "" if list(axes) == sorted(axes) else "transposed, and then "
                return "permuted", (
                    f"{before}{moved.size} of its {found.size}"
                    f" {lines or f'slices along axis {axis}'} have moved: {moved[0]} is the golden {source}"
                )
    if unordered_hash(target, dtype) == unordered_hash(golden, dtype):
        return "permuted", "it has the golden elements in another order"
    return None


def _reshaping(target: StoredWeight, golden: StoredWeight) -> tuple[Status, str] | None:
    """Joining or splitting axes is harmless. Any other reshape moves elements to other rows."""
    ours, theirs = target.squeezed(), golden.squeezed()
    flat = ours if ours.shape == theirs.shape else ours.reshaped(theirs.shape)
    if flat is None or same_values(flat, theirs) is None:
        return None
    first, second = (set(accumulate(weight.shape, mul)) for weight in (ours, theirs))
    if first <= second or second <= first:
        return "reshaped", _shapes(target, golden)
    return "permuted", f"{_shapes(target, golden)}, and was reshaped, not transposed"


def _shapes(target: StoredWeight, golden: StoredWeight) -> str:
    return f"it is {list(target.shape)} here and {list(golden.shape)} in the golden checkpoint"


def _change(target: StoredWeight, golden: StoredWeight, measured: WeightDifference | None) -> tuple[Status, str]:
    if measured is None:
        shapes, corner = _shapes(target, golden), (0,) * len(target.shape)
        shared = tuple(map(min, target.shape, golden.shape))
        is_inside = len(target.shape) == len(golden.shape) and shared in (target.shape, golden.shape)
        if is_inside and same_values(target.box(corner, shared), golden.box(corner, shared)) is not None:
            return "resized", f"{shapes}, and equal where both have elements"
        return "differs", shapes
    if measured.nonfinite:
        return "differs", f"{measured.nonfinite} of its elements disagree on NaN or Inf"
    if not (measured.target_norm and measured.golden_norm):
        return "differs", f"it is all zeros {'in the golden checkpoint' if measured.target_norm else 'here'}"
    factor = measured.target_norm / measured.golden_norm * (measured.cosine or 0)
    if measured.relative > 1e-3 and 1 - (measured.cosine or 0) ** 2 < 1e-4 * min(measured.relative, 1) ** 2:
        return "differs", f"it is the golden weight times {factor:.4g}"
    return "differs", f"it is off by {100 * measured.relative:.3g}% (cosine {measured.cosine:.6g})"
