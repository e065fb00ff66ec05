"""What the check found out about one call."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Literal

import msgspec

from msprobe_core.check.criteria.tolerance import Excess

Status = Literal["pass", "error", "SKIP", "N/A"]


class CheckFinding(msgspec.Struct):
    """The judgement of one output or gradient."""

    phase: Literal["forward", "backward"]
    index: int
    """Its place among the outputs of its record."""
    status: Status
    message: str = ""
    dtype: str = ""
    reference_dtype: str = ""
    shape: list[int] = []
    metrics: dict[str, float] = {}
    excess: Excess | None = None
    gradient_of: str = ""
    """The slot of the input that a gradient belongs to."""
    overflows: bool = False
    """Whether the tested tensor holds NaN or Inf."""


class CallVerdict(msgspec.Struct):
    forward: Status
    backward: Status = "N/A"
    message: str = ""
    findings: list[CheckFinding] = []

    @classmethod
    def of(cls, findings: list[CheckFinding]) -> CallVerdict:
        forward = [finding for finding in findings if finding.phase == "forward"]
        backward = [finding for finding in findings if finding.phase == "backward"]
        notable = [finding for finding in findings if finding.status == "error"] or findings
        message = "; ".join(dict.fromkeys(finding.message for finding in notable if finding.message))
        return cls(
            overall(item.status for item in forward), overall(item.status for item in backward), message, findings
        )

    @property
    def failed(self) -> bool:
        return "error" in (self.forward, self.backward)


def overall(statuses: Iterable[Status]) -> Status:
    present = set(statuses)
    order: tuple[Status, ...] = ("error", "pass", "SKIP")
    return next((status for status in order if status in present), "N/A")
