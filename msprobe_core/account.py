"""The account that every comparison and check keeps, and the outcome that follows from it.

Each item that either side holds is compared, or excused for a named reason, or else is a doubt. Stages only add causes
and doubts, so none of them can turn what another did not understand into an all-clear.
"""

from collections.abc import Sized
from typing import Literal

import msgspec

Outcome = Literal["identical", "close", "diverged", "inconclusive"]


class Doubt(msgspec.Struct, frozen=True):
    """Something that was not compared, or whose difference nothing explains. It rules out an all-clear."""

    reason: str
    """A stable name for its kind, such as `missing_steps`."""
    message: str
    remedy: str = ""
    """What would settle it."""
    step: int | None = None
    rank: int | None = None
    """Where it arose; None if it concerns the runs as a whole."""

    def __str__(self) -> str:
        return f"{self.message}: {self.remedy}" if self.remedy else self.message


def outcome_of(causes: Sized, doubts: Sized, differs: bool) -> Outcome:
    """`differs` tells whether anything that was compared differs at all, if only by rounding."""
    if len(causes):
        return "diverged"
    if len(doubts):
        return "inconclusive"
    return "close" if differs else "identical"


def is_clear(outcome: Outcome) -> bool:
    return outcome in ("identical", "close")
