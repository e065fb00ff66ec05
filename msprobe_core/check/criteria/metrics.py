"""The measurements in the details file, as mindstudio-probe defines them."""

import math
from collections import defaultdict
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from msprobe_core.numerics.dtypes import Array

# By the name that the code uses: the column's title.
COLUMNS = {
    "cosine": "余弦相似度",
    "max_error": "最大绝对误差",
    "hundredth": "双百指标",
    "thousandth": "双千指标",
    "ten_thousandth": "双万指标",
    "unequal": "二进制一致错误率",
    "balance": "误差均衡性",
    "rmse": "均方根误差",
    "small_wrong": "小值域错误占比",
    "max_relative": "相对误差最大值",
    "mean_relative": "相对误差平均值",
    "nonfinite_wrong": "inf/nan错误率",
    "relative_wrong": "相对误差错误率",
    "absolute_wrong": "绝对误差错误率",
    "max_ulp": "ULP误差最大值",
    "mean_ulp": "ULP误差平均值",
    "ulp_wrong": "ULP误差大于阈值占比",
}
Metrics = dict[str, float]
_CHUNK = 1 << 15


class Bounds(NamedTuple):
    """The constants of the standards for one dtype."""

    small: float
    rtol: float
    atol: float
    benchmark_atol: float
    floor: float
    ulps: int
    accumulated: float
    balance: float


BOUNDS = {
    "float16": Bounds(2**-10, 2**-10, 2**-16, 1e-16, 2**-11, 1, 2**-8, 2**-20),
    "bfloat16": Bounds(2**-10, 2**-8, 1e-16, 1e-16, 2**-8, 1, 2**-7, 2**-7),
    "float32": Bounds(2**-20, 2**-20, 2**-30, 2**-30, 2**-14, 32, 2**-11, 2**-14),
}
_BYTE_BOUNDS = Bounds(2**-4, 2**-2, 2**-6, 2**-6, 2**-2, 1, 2**-2, 2**-2)  # for float8, which has 2 or 3 bits


def bounds_of(dtype: str) -> Bounds:
    return BOUNDS.get(dtype, _BYTE_BOUNDS if "float8" in dtype else BOUNDS["float32"])


def measure(tested: Array, reference: Array, standard: str) -> Metrics:
    """The common measurements, and those that `standard` needs. The arrays have one shape and are not empty."""
    if "float" not in tested.dtype.name:
        return {"unequal": float(np.mean(tested != reference))}
    tally = _Tally(tested.dtype, reference.dtype, standard)
    got, expected = tested.reshape(-1), reference.reshape(-1)
    with np.errstate(all="ignore"):
        for start in range(0, got.size, _CHUNK):
            tally.add(got[start : start + _CHUNK], expected[start : start + _CHUNK])
    return tally.metrics(got.size)


class _Tally:
    def __init__(self, dtype: np.dtype[np.generic], reference_dtype: np.dtype[np.generic], standard: str) -> None:
        self._info = ml_dtypes.finfo(dtype)
        self._epsilon = float(ml_dtypes.finfo(reference_dtype).eps)
        self._standard = standard
        self._bounds = bounds = bounds_of(dtype.name)
        accumulative = (1.0, bounds.accumulated, bounds.accumulated)
        self._absolute = accumulative if standard == "accumulative" else (bounds.small, bounds.rtol, bounds.atol)
        self._sums: defaultdict[str, float] = defaultdict(float)
        self._peaks: defaultdict[str, float] = defaultdict(float)

    def add(self, tested: Array, reference: Array) -> None:
        got, expected = tested.astype(np.float64), reference.astype(np.float64)
        if self._standard == "binary":
            rounded = reference.astype(tested.dtype).astype(np.float64)
            self._count(unequal=(got != rounded) & ~(np.isnan(got) & np.isnan(rounded)))
        signed = got - expected
        if not math.isfinite(signed.sum()):
            finite = np.isfinite(signed)
            self._add_nonfinite(got[~finite], expected[~finite])
            got, expected, signed = got[finite], expected[finite], signed[finite]
        errors, sizes = np.abs(signed), np.abs(expected)
        relative = errors / (sizes + self._epsilon)
        small = sizes <= self._bounds.small
        ordinary = relative * ~small
        self._count(hundredth=relative >= 0.01, thousandth=relative >= 0.001, ten_thousandth=relative >= 0.0001)
        self._count(above=signed > 0, below=signed < 0, small=small, ordinary=~small)
        self._count(small_wrong=small & (errors > self._bounds.benchmark_atol))
        self._sum(dot=got @ expected, got=got @ got, expected=expected @ expected)
        self._sum(relative=ordinary.sum(), squares=errors @ (errors * ~small))
        self._peak(max_error=errors, max_relative=ordinary)
        if self._standard == "ulp":
            exponents = np.where(sizes == 0, 0, np.maximum(np.frexp(sizes)[1] - 1, self._info.minexp))
            ulps = np.ldexp(errors, self._info.nmant - exponents)
            self._count(ulp_wrong=ulps > self._bounds.ulps)
            self._sum(ulps=ulps.sum())
            self._peak(max_ulp=ulps)
        elif self._standard in ("absolute", "accumulative"):
            threshold, rtol, atol = self._absolute
            tiny = sizes <= threshold
            self._count(tiny=tiny, large=~tiny)
            self._count(absolute_wrong=tiny & (errors > atol), relative_wrong=~tiny & (relative > rtol))

    def _add_nonfinite(self, got: Array, expected: Array) -> None:
        largest = float(self._info.max)
        clipped = np.clip(expected, -largest, largest)
        near = np.abs(np.clip(got, -largest, largest) - clipped) <= self._absolute[1] * np.abs(clipped)
        wrong = ~(near | (np.isnan(got) & np.isnan(expected)))
        self._count(nonfinite_wrong=wrong, hundredth=wrong, thousandth=wrong, ten_thousandth=wrong, ulp_wrong=wrong)
        self._sum(nonfinite=wrong.size)
        if wrong.any():
            self._peaks.update(max_error=math.inf, max_relative=math.inf)

    def _count(self, **masks: Array) -> None:
        self._sum(**{name: np.count_nonzero(mask) for name, mask in masks.items()})

    def _sum(self, **values: Any) -> None:
        for name, value in values.items():
            self._sums[name] += float(value)

    def _peak(self, **arrays: Array) -> None:
        for name, array in arrays.items():
            self._peaks[name] = max(self._peaks[name], float(array.max(initial=0.0)))

    def metrics(self, size: int) -> Metrics:
        sums = self._sums

        def share(part: str, whole: str) -> float:
            return sums[part] / sums[whole] if sums[whole] else 0.0

        norms = math.sqrt(sums["got"]) * math.sqrt(sums["expected"])
        metrics = {
            "cosine": min(sums["dot"] / norms, 1.0) if norms else float(sums["got"] == sums["expected"]),
            **{name: 1 - sums[name] / size for name in ("hundredth", "thousandth", "ten_thousandth")},
            "balance": abs(sums["above"] - sums["below"]) / size,
            "rmse": math.sqrt(share("squares", "ordinary")),
            "small_wrong": share("small_wrong", "small"),
            "mean_relative": share("relative", "ordinary"),
            "nonfinite_wrong": share("nonfinite_wrong", "nonfinite"),
            **self._peaks,
        }
        if self._standard == "binary":
            metrics["unequal"] = sums["unequal"] / size
        elif self._standard == "ulp":
            metrics.update(mean_ulp=sums["ulps"] / size, ulp_wrong=sums["ulp_wrong"] / size)
        elif self._standard in ("absolute", "accumulative"):
            metrics["relative_wrong"] = share("relative_wrong", "large")
            metrics["absolute_wrong"] = share("absolute_wrong", "tiny")
        return metrics
