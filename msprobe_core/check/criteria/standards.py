"""The accuracy standards of mindstudio-probe, with its thresholds. Each judges measurements, not tensors."""

import math
from collections.abc import Callable
from typing import NamedTuple

from msprobe_core.check.criteria.metrics import Metrics, bounds_of
from msprobe_core.ops.names import kernel_name
from msprobe_core.ops.traits import Trait, traits_of

# The limits of the ratios of the largest relative error, the mean relative error and the RMSE.
_USUAL_RATIOS = (10.0, 2.0, 2.0)
_TIGHTER_RATIOS = {
    **dict.fromkeys("embedding npufusionattention npufusionattentiongrad scatter scatteradd".split(), (5, 1.5, 1.5)),
    **dict.fromkeys(
        """addmm matmul mm gelu layernorm index onehot sum nonzero npurmsnorm npurmsnormbackward
        npucrossentropyloss npucrossentropylossbackward""".split(),
        (2, 1.2, 1.2),
    ),
}


class Criterion(NamedTuple):
    name: str
    value: float
    passed: bool
    binding: bool = True
    """False for one that is only reported."""


class MeasuredTensor(NamedTuple):
    op: str
    dtype: str
    tested: Metrics
    other: Metrics
    """The same measurements of a device that is trusted."""

    def ratio(self, name: str) -> float:
        ours, theirs = self.tested[name], self.other[name]
        if math.isfinite(ours) and math.isfinite(theirs):
            return ours / max(theirs, bounds_of(self.dtype).floor)
        return 1.0 if str(ours) == str(theirs) else math.inf


def _none_of(measured: MeasuredTensor, *names: str) -> list[Criterion]:
    return [Criterion(name, measured.tested[name], measured.tested[name] == 0) for name in names]


def _absolute(measured: MeasuredTensor) -> list[Criterion]:
    return _none_of(measured, "nonfinite_wrong", "relative_wrong", "absolute_wrong")


def _binary(measured: MeasuredTensor) -> list[Criterion]:
    return _none_of(measured, "unequal")


def _thousandth(measured: MeasuredTensor) -> list[Criterion]:
    return [Criterion("thousandth", measured.tested["thousandth"], measured.tested["thousandth"] >= 0.999)]


def _accumulative(measured: MeasuredTensor) -> list[Criterion]:
    balance = measured.tested["balance"]
    return [*_absolute(measured), Criterion("balance", balance, balance <= bounds_of(measured.dtype).balance)]


def _ulp(measured: MeasuredTensor) -> list[Criterion]:
    mean, share, ratio = measured.tested["mean_ulp"], measured.tested["ulp_wrong"], measured.ratio("ulp_wrong")
    passed = ratio < 1 or (mean < 64 or share < 0.05 if measured.dtype == "float32" else share < 0.001)
    return [
        Criterion("mean_ulp", mean, passed, binding=False),
        Criterion("ulp_wrong", share, passed),
        Criterion("ulp_wrong_ratio", ratio, passed, binding=False),
    ]


def _benchmark(measured: MeasuredTensor) -> list[Criterion]:
    limits = (2.0, 2.0, *_TIGHTER_RATIOS.get(kernel_name(measured.op), _USUAL_RATIOS))
    return [
        Criterion(f"{name}_ratio", measured.ratio(name), measured.ratio(name) <= limit, binding=name != "balance")
        for name, limit in zip(("balance", "small_wrong", "max_relative", "mean_relative", "rmse"), limits)
    ]


class Standard(NamedTuple):
    title: str
    apply: Callable[[MeasuredTensor], list[Criterion]]
    """Raises KeyError if a measurement that it needs is missing."""


STANDARDS = {
    "absolute": Standard("绝对阈值法", _absolute),
    "binary": Standard("二进制一致法", _binary),
    "ulp": Standard("ULP误差比对法", _ulp),
    "thousandth": Standard("双千指标法", _thousandth),
    "benchmark": Standard("标杆比对法", _benchmark),
    "accumulative": Standard("累积误差比对法", _accumulative),
}


def standard_for(op: str, dtype: str, chosen: str) -> str:
    """The standard for one result of an op. `chosen` wins for floats if it names a standard."""
    name = kernel_name(op)
    if "float" not in dtype:
        return "binary"
    if chosen in STANDARDS:
        return chosen
    if Trait.EXACT in traits_of(name):
        return "binary"
    if Trait.MATRIX_PRODUCT in traits_of(name) or "float8" in dtype:
        return "ulp"
    if Trait.ARITHMETIC in traits_of(name):
        return "absolute"
    return "thousandth" if name in ("conv1d", "conv2d") else "benchmark"


def objection(standard: str, criteria: list[Criterion]) -> str:
    """The criteria that fail, in words; empty if the standard is met."""
    missed = [f"{item.name} is {item.value:.3g}" for item in criteria if item.binding and not item.passed]
    return f"misses the {standard} standard: {', '.join(missed)}" if missed else ""
