"""The settings of two optimizers in one step. A setting that only one of them has shows in the updates."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from msprobe_core.compare.predict import constants as c
from msprobe_core.dump.trace import StepOfTrace
from msprobe_core.numerics.dtypes import Array
from msprobe_core.ops.aliases import MINDSPORE
from msprobe_core.ops.arguments import DEFINING, DEFINING_IN_TRAINING

COUNT = "step"
_SETTINGS = DEFINING | DEFINING_IN_TRAINING | {COUNT}


class OtherSetting(NamedTuple):
    key: str
    weight: str
    """The first that it applies to; empty if the optimizers have one group."""
    values: list[Any]

    def __str__(self) -> str:
        what = "count of steps" if self.key == COUNT else self.key
        whose = f" for {self.weight}" if self.weight else ""
        ours, theirs = (f"{value:.7g}" if isinstance(value, float) else value for value in self.values)
        return f"the optimizer's {what}{whose} is {ours} here and {theirs} in the golden run"


class GroupSettings:
    def __init__(self) -> None:
        self._largest_rate = 0.0

    def differences(self, target: StepOfTrace, golden: StepOfTrace, positions: Array) -> Iterator[OtherSetting]:
        """`positions` are those of the paired weights in the two headers. Groups that share a weight are compared."""
        if not (target.held.settings and golden.held.settings):
            return
        groups = {(0, 0): ""}
        if len(target.held.settings) > 1 or len(golden.held.settings) > 1:
            pairs = ((target.header.weights[a], golden.header.weights[b]) for a, b in reversed(positions.T.tolist()))
            groups = {(weight.group, partner.group): weight.name for weight, partner in pairs}
        for (our_group, their_group), name in groups.items():
            ours, theirs = _defining(target.held.settings[our_group]), _defining(golden.held.settings[their_group])
            if isinstance(theirs.get("lr"), float):
                self._largest_rate = max(self._largest_rate, theirs["lr"])
            for key in sorted(ours.keys() & theirs.keys()):
                # A schedule that is computed in float32 is inexact near zero.
                if not _are_equal(ours[key], theirs[key], c.RESOLUTION * self._largest_rate if key == "lr" else 0.0):
                    yield OtherSetting(key, name, [ours[key], theirs[key]])


def _defining(settings: dict[str, Any]) -> dict[str, Any]:
    named = {MINDSPORE.arguments.get(key, key): value for key, value in settings.items()}
    return {key: value for key, value in named.items() if key in _SETTINGS and value is not None}


def _are_equal(ours: Any, theirs: Any, allowed: float) -> bool:
    if isinstance(ours, list) and isinstance(theirs, list) and len(ours) == len(theirs):
        return all(_are_equal(a, b, allowed) for a, b in zip(ours, theirs))
    if isinstance(ours, float | int) and isinstance(theirs, float | int):
        return math.isclose(ours, theirs, rel_tol=c.RESOLUTION, abs_tol=allowed)
    return bool(ours == theirs)
