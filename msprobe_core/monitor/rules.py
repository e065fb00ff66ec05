"""Alert rules. A plugin offers more through `msprobe_alert_rules`."""

import math
from typing import NamedTuple, Protocol


class Reading(NamedTuple):
    """One op's value for one tensor in one step."""

    tag: str
    """Such as `0:blocks.1.mlp.output:0/rank0/actv`."""
    op: str
    value: float
    history: float | None
    """The moving average of the earlier finite magnitudes; None until one was not zero."""


class Rule(Protocol):
    def fires(self, reading: Reading) -> bool:
        """Whether the reading is an anomaly. Called on the training thread, after the optimizer's step."""


class AnomalyTurbulence:
    """A norm or a mean that exceeds its history by more than `threshold` times that history."""

    def __init__(self, threshold: float) -> None:
        self._factor = 1 + _non_negative(threshold)

    def fires(self, reading: Reading) -> bool:
        _, op, value, history = reading
        return op in ("norm", "mean") and history is not None and abs(value) > history * self._factor


class AnomalyNan:
    """NaN, Inf, or a magnitude above `threshold`."""

    def __init__(self, threshold: float | None = None) -> None:
        self._limit = math.inf if threshold is None else _non_negative(threshold)

    def fires(self, reading: Reading) -> bool:
        return not math.isfinite(reading.value) or abs(reading.value) > self._limit


def _non_negative(threshold: float) -> float:
    if isinstance(threshold, bool) or not float(threshold) >= 0:
        raise ValueError(f"`threshold` must be a number from 0 up, not {threshold!r}")
    return float(threshold)
