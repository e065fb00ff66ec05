"""The peer's columns, and the cells that describe and measure one pair of values, spelt as the peer spells them."""

import math
import sys
import zlib
from collections.abc import Iterable
from functools import lru_cache
from operator import attrgetter
from typing import Any, Literal

import msgspec

from msprobe_core.compare.measure.ruler import Ruler
from msprobe_core.dump.records import Dump, Leaf, Tensor
from msprobe_core.io.tables import quoted

Mode = Literal["tensor", "statistics", "md5"]

ABSENT = "N/A"
METRICS: dict[Mode, list[str]] = {
    "tensor": [
        "Cosine", "EucDist", "MaxAbsErr", "MaxRelativeErr", "One Thousandth Err Ratio", "Five Thousandths Err Ratio",
    ],
    "statistics": [
        "Max diff", "Min diff", "Mean diff", "L2norm diff",
        "MaxRelativeErr", "MinRelativeErr", "MeanRelativeErr", "NormRelativeErr",
    ],
    "md5": ["NPU MD5", "BENCH MD5"],
}  # fmt: skip
SUMMARIES = [f"{side} {name}" for side in ("NPU", "Bench") for name in ("max", "min", "mean", "l2norm")]

_UNSUPPORTED = "unsupported"
_ZERO_NORM = 2.0**-52
_FLOAT_ONLY = frozenset([float])
_statistics = attrgetter("max", "min", "mean", "norm")
_encode = msgspec.json.Encoder().encode


def mode_of(target: Dump, golden: Dump) -> Mode:
    """The most that both dumps hold."""
    dumps = (target, golden)
    if all(dump.header.task in ("tensor", "overflow_check") for dump in dumps):
        return "tensor"
    firsts = (next((leaf.md5 for call in dump.calls for leaf in call.leaves if leaf.is_tensor), None) for dump in dumps)
    return "md5" if None not in firsts else "statistics"


def columns(mode: Mode, with_stacks: bool, custom: Iterable[str] = ()) -> list[str]:
    start = [
        f"{side} {name}" for name in ("Name", "Dtype", "Tensor Shape", "Requires_grad") for side in ("NPU", "Bench")
    ]
    end = ["Requires_grad Consistent", "Result", "Err_message"]
    optional = ["NPU_Stack_Info"] * with_stacks + ["Data_name"] * (mode == "tensor")
    return start + METRICS[mode] + list(map(quoted, custom)) + SUMMARIES * (mode != "md5") + end + optional


class Value:
    """What a row says of one side: a tensor, a plain value, a null, or nothing."""

    __slots__ = ("dtype", "gradient", "leaf", "shape", "shown", "statistics")

    def __init__(self, leaf: Leaf | None, is_null: bool = False) -> None:
        self.leaf = leaf
        statistics: list[Any]
        if leaf is None:
            self.dtype = self.shape = self.gradient = ABSENT
            statistics = [None if is_null else ABSENT] * 4
        elif leaf.plain is None:
            self.dtype, self.shape, self.gradient = _described(leaf.tensor.dtype, leaf.requires_grad, leaf.tensor.shape)
            statistics = list(_statistics(leaf.tensor))
        else:
            is_slice = leaf.plain.type == "slice"
            self.dtype, self.shape = ("slice", '"(3,)"') if is_slice else (str(type(leaf.value)), "[]")
            self.gradient = ABSENT
            statistics = [leaf.value] * 4
        self.statistics = statistics if leaf or is_null else None
        self.shown = ",".join(map(_shown, statistics))

    @property
    def checksum(self) -> str:
        if self.leaf is None:
            return ABSENT
        if self.leaf.is_tensor:
            return _shown(self.leaf.md5 or ABSENT)
        return f"{zlib.crc32(str(self.leaf.value).encode(errors='replace')):08x}"


@lru_cache(maxsize=1024)
def _described(dtype: str, requires_grad: bool | None, shape: tuple[int, ...]) -> tuple[str, str, str]:
    return quoted(dtype), quoted(str(list(shape))), ABSENT if requires_grad is None else str(requires_grad)


def usual_measurements(ours: Tensor, theirs: Tensor) -> str | None:
    """`measurements` of statistics, in a third of the time, for two tensors whose statistics are finite floats."""
    try:
        a0, a1, a2, a3 = a = _statistics(ours)
        b0, b1, b2, b3 = b = _statistics(theirs)
        d0, d1, d2, d3 = gaps = a0 - b0 or 0, a1 - b1 or 0, a2 - b2 or 0, a3 - b3 or 0
        percents = (
            d0 and abs(d0 / b0) * 100,
            d1 and abs(d1 / b1) * 100,
            d2 and abs(d2 / b2) * 100,
            d3 and abs(d3 / b3) * 100,
        )
        dtype, shape, flag = _described(ours.dtype, ours.requires_grad, ours.shape)
        other = _described(theirs.dtype, theirs.requires_grad, theirs.shape)
    except (ArithmeticError, TypeError):
        return None
    if _FLOAT_ONLY.issuperset(map(type, a + b)) and math.isfinite(sum(percents)):
        differences, shares, summaries = _encode((gaps, percents, a + b)).decode()[2:-2].split("],[")
        shares = f",{shares.replace(',', '%,')}%".replace(",0%", ",0")
        described = f"{dtype},{other[0]},{shape},{other[1]},{flag},{other[2]}"
        return f"{described},{differences}{shares},{summaries},{flag == other[2]}"
    return None


def measurements(mode: Mode, ours: Value, theirs: Value, ruler: Ruler, custom: Iterable[str] = ()) -> str:
    """The cells from `NPU Dtype` to `Requires_grad Consistent`."""
    if mode == "md5":
        metrics = f"{ours.checksum},{theirs.checksum}"
    else:
        cells = _of_tensors(ours.leaf, theirs.leaf, ruler) if mode == "tensor" else _of_statistics(ours, theirs)
        metrics = f"{','.join([*cells, *custom])},{ours.shown},{theirs.shown}"
    return (
        f"{ours.dtype},{theirs.dtype},{ours.shape},{theirs.shape},{ours.gradient},{theirs.gradient},{metrics},"
        f"{ours.gradient == theirs.gradient}"
    )


def _shown(value: Any) -> str:
    if type(value) is float:
        # The space keeps a spreadsheet from reading -inf as a formula.
        return repr(value) if math.isfinite(value) else "Nan" if math.isnan(value) else f" {value}"
    return str(value) if isinstance(value, int) else quoted(str(value))


def _of_statistics(ours: Value, theirs: Value) -> list[str]:
    if ours.statistics is None or theirs.statistics is None:
        return [ABSENT] * 8
    if ours.shown == theirs.shown:
        return ["0"] * 8
    differences, shares = zip(*map(_difference, ours.statistics, theirs.statistics))
    return [*differences, *shares]


def _difference(a: Any, b: Any) -> tuple[str, str]:
    if a == b or (a != a and b != b):
        return "0", "0"
    if not all(type(one) is float or (type(one) is int and abs(one) <= sys.float_info.max) for one in (a, b)):
        return "Diff", "Diff"
    difference = float(a) - float(b)
    if not math.isfinite(difference):
        return (_shown(difference),) * 2
    return repr(difference), f"{abs(difference / b) * 100}%" if b else "inf"


def _of_tensors(target: Leaf | None, golden: Leaf | None, ruler: Ruler) -> list[str]:
    if target is None or golden is None or not (target.is_tensor and golden.is_tensor and target.size):
        return [_UNSUPPORTED] * 6
    if [size for size in target.shape if size != 1] != [size for size in golden.shape if size != 1]:
        return ["shape unmatched"] * 6
    sums = ruler.sums(target, golden)
    if sums is None or sums.unaligned:
        return [_UNSUPPORTED if sums is None else ABSENT] * 6
    maxima = [_shown(round(error, 12)) for error in (sums.largest, sums.largest_relative)]
    count = target.size * (2 if "complex" in target.dtype + golden.dtype else 1)
    if count == 1:
        return [_UNSUPPORTED] * 2 + maxima + [_UNSUPPORTED] * 2
    ratios = [_shown(round(within / count, 12)) for within in (sums.within_1, sums.within_5)]
    norms = math.sqrt(sums.aa), math.sqrt(sums.bb)
    if min(norms) <= _ZERO_NORM:
        cosine = 1.0 if max(norms) <= _ZERO_NORM else math.nan
    else:
        cosine = sums.ab / norms[0] / norms[1]
    return [_shown(round(cosine, 6 if cosine > 0.9999 else 12)), _shown(math.sqrt(sums.dd)), *maxima, *ratios]
