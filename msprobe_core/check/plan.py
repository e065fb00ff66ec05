"""Which calls a check judges, how, and with how many processes."""

import os
from dataclasses import dataclass, field

from msprobe_core.check.calls.cases import Excuse, RecordedCall, tensor_entries
from msprobe_core.dump.records import walk
from msprobe_core.ops.names import is_collective, kernel_name, normal_name
from msprobe_core.ops.traits import Trait, traits_of


@dataclass
class CheckPlan:
    """How calls are checked."""

    replay: bool = False
    """Whether to make calls again even though their results were saved."""
    devices: list[str] = field(default_factory=lambda: ["auto"])
    standard: str = "rounding"
    workers: int = 1
    timeout: float = 300
    imports: list[str] = field(default_factory=list)
    jit: bool = False
    repeats: int = 1
    """How often a script makes its call."""
    white_list: list[str] = field(default_factory=list)
    black_list: list[str] = field(default_factory=list)

    @property
    def threads(self) -> int:
        """Each worker's share of the cores."""
        return max(1, _cores() // self.workers)

    def reason_to_skip(self, case: RecordedCall) -> str:
        """Why a call is skipped without being run; empty if it is not."""
        if is_listed(case, self.black_list):
            return Excuse.BLACK_LISTED.value
        if self.white_list and not is_listed(case, self.white_list):
            return Excuse.NOT_WHITE_LISTED.value
        if is_collective(case.prefix):
            return Excuse.COLLECTIVE.value
        if Trait.ALLOCATING in traits_of(case.op):
            return Excuse.ALLOCATION.value
        if kernel_name(case.op) in ("asstrided", "asstridedscatter"):
            return Excuse.STRIDED_VIEW.value
        if case.forward.output is None and not self.replay:
            return "its results were not recorded (see `data_mode`)"
        # A record without any result may be of `x[i] = y`, which a replay can judge.
        is_known = any(item is not None for _, item in walk(case.forward.output or ()))
        if (is_known or (case.has_results and not self.replay)) and not tensor_entries(case.forward.output):
            return Excuse.NO_TENSOR.value
        return ""


def is_listed(case: RecordedCall, words: list[str]) -> bool:
    spellings = {case.op.lower(), kernel_name(case.op), f"{case.prefix}.{case.op}".lower(), case.name.lower()}
    given = {word.strip().lower() for word in words}
    # `layer_norm` names every variant of that op, and `add_` only the one that works in place.
    return bool(spellings & (given | {normal_name(word) for word in given if word == word.strip("_").split(".")[0]}))


def usual_workers() -> int:
    """At most 8, since each holds a framework and one call in memory."""
    return min(_cores(), 8)


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
