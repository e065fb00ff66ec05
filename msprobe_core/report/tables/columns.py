"""mindstudio-probe's columns, and the cells that describe and measure one pair of values, in its spelling."""

import math
import sys
import zlib
from collections.abc import Iterable
from functools import lru_cache
from itertools import chain
from operator import attrgetter
from typing import Any, Literal

import msgspec
import numpy as np

from msprobe_core.compare.measure.ruler import Ruler
from msprobe_core.dump.records import NO_TENSOR, Dump, Leaf
from msprobe_core.io.tables import quoted
from msprobe_core.report.tables.rows import Row, is_null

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
_statistics = attrgetter("max", "min", "mean", "norm")
_NO_NUMBERS = (math.nan,) * 8
_encode = msgspec.json.Encoder().encode


def mode_of(target: Dump, golden: Dump) -> Mode:
    """The most that both dumps hold."""
    dumps = (target, golden)
    if all(dump.header.task in ("tensor", "overflow_check") for dump in dumps):
        return "tensor"
    firsts = (
        next((leaf.md5 for call in dump.listed for leaf in call.leaves if leaf.is_tensor), None) for dump in dumps
    )
    return "md5" if None not in firsts else "statistics"


def columns(mode: Mode, with_stacks: bool, custom: Iterable[str] = ()) -> list[str]:
    titles = [
        f"{side} {name}" for name in ("Name", "Dtype", "Tensor Shape", "Requires_grad") for side in ("NPU", "Bench")
    ]
    titles += [*METRICS[mode], *map(quoted, custom)]
    if mode != "md5":
        titles += SUMMARIES
    titles += ["Requires_grad Consistent", "Result", "Err_message"]
    if with_stacks:
        titles.append("NPU_Stack_Info")
    if mode == "tensor":
        titles.append("Data_name")
    return titles


class Value:
    """What a row says of one side: a tensor, a plain value, a null, or nothing."""

    __slots__ = ("dtype", "gradient", "leaf", "shape", "shown", "statistics")

    def __init__(self, leaf: Leaf | None) -> None:
        self.leaf = leaf
        statistics: list[Any]
        if leaf is None or is_null(leaf):
            self.leaf = None
            self.dtype = self.shape = self.gradient = ABSENT
            statistics = [None if leaf else ABSENT] * 4
        elif leaf.plain is None:
            self.dtype, self.shape, self.gradient = _described(leaf.tensor.dtype, leaf.requires_grad, leaf.tensor.shape)
            statistics = list(_statistics(leaf.tensor))
        else:
            is_slice = leaf.plain.type == "slice"
            self.dtype, self.shape = ("slice", '"(3,)"') if is_slice else (str(type(leaf.value)), "[]")
            self.gradient = ABSENT
            statistics = [leaf.value] * 4
        self.statistics = statistics if leaf else None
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


def usual_measurements(rows: list[Row]) -> list[str | None]:
    """`measurements` of statistics, in bulk. None for the rows that hold anything but finite floats."""
    pairs = [(leaf.tensor, golden.tensor if golden else NO_TENSOR) for leaf, golden in rows]
    numbers = [
        (a.max, a.min, a.mean, a.norm, b.max, b.min, b.mean, b.norm)
        if type(a.max) is type(a.min) is type(a.mean) is type(a.norm) is float
        and type(b.max) is type(b.min) is type(b.mean) is type(b.norm) is float
        else _NO_NUMBERS
        for a, b in pairs
    ]
    table = np.fromiter(chain.from_iterable(numbers), np.float64, 8 * len(numbers)).reshape(-1, 8)
    with np.errstate(all="ignore"):
        gaps = table[:, :4] - table[:, 4:]
        percents = np.where(gaps, abs(gaps / table[:, 4:]) * 100, 0.0)
    are_usual = np.isfinite(percents).all(1).tolist()
    # No difference is spelt 0. The encoder gives `null` for NaN, and no number contains that.
    differences, shares = (_encode(np.where(gaps, part, np.nan).tolist()).decode()[2:-2] for part in (gaps, percents))
    cells = zip(
        [_both_described(a.dtype, a.requires_grad, a.shape, b.dtype, b.requires_grad, b.shape) for a, b in pairs],
        differences.replace("null", "0").split("],["),
        f"{shares.replace(',', '%,')}%".replace("]%,[", "%\n").replace("null%", "0").split("\n"),
        _encode(numbers).decode()[2:-2].split("],["),
        are_usual,
    )
    return [
        f"{start},{difference},{share},{summary},{end}" if is_usual else None
        for (start, end), difference, share, summary, is_usual in cells
    ]


@lru_cache(maxsize=1024)
def _both_described(*descriptions: Any) -> tuple[str, str]:
    """Takes the arguments of `_described` for each side."""
    ours, theirs = _described(*descriptions[:3]), _described(*descriptions[3:])
    return ",".join(cell for both in zip(ours, theirs) for cell in both), str(ours[2] == theirs[2])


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
    if not all(
        type(number) is float or (type(number) is int and abs(number) <= sys.float_info.max) for number in (a, b)
    ):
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
    maxima = [_shown(float(f"{error:.12g}")) for error in (sums.largest, sums.largest_relative)]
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
