"""How the terminal and the pages group causes and say where they lie."""

from collections import defaultdict
from collections.abc import Iterable

from msprobe_core.compare.verdict import Cause


def by_reason(causes: Iterable[Cause]) -> list[list[Cause]]:
    """The causes that share a phase and a message, in the order of each group's first."""
    alike = defaultdict(list)
    for cause in causes:
        alike[cause.phase, cause.message].append(cause)
    return list(alike.values())


def where(cause: Cause) -> str:
    return f"{cause.module or 'the root'} ({cause.phase}, step {cause.step}, rank {cause.rank})"
