"""The cards at the top of a page: one for each reason."""

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

from msgspec.structs import asdict

from msprobe_core.compare.verdict import Cause
from msprobe_core.report.causes import by_reason
from msprobe_core.report.html.cause_details import CauseContext
from msprobe_core.report.html.shell import pack
from msprobe_core.report.html.wording import measured_at

_MOST_CARDS = 12


class Card(NamedTuple):
    cause: Cause
    context: CauseContext | None
    alike: list[Cause]
    """Later causes with the same reason."""


def cards_of(
    causes: Sequence[Cause],
    context: Callable[[Cause], CauseContext | None],
    part_of: Callable[[Cause], tuple[int, int]] = attrgetter("step", "rank"),
) -> dict[str, Any]:
    """The templates' variables for the causes."""
    alike = by_reason(causes)
    cards = [Card(first, context(first), others) for first, *others in alike[:_MOST_CARDS]]
    numbers = {id(cause): number for number, group in enumerate(alike, 1) for cause in group}
    return {
        "cards": cards,
        "more": len(alike) - len(cards),
        "blamed": set(map(part_of, causes)),
        "parts": {(cause.step, cause.rank): part_of(cause) for cause in causes},
        "causes": pack([_for_scripts(cause, numbers[id(cause)]) for cause in causes]),
    }


def _for_scripts(cause: Cause, number: int) -> dict[str, Any]:
    """`number` is that of its card."""
    return asdict(cause) | {"number": number, "measuredAt": measured_at(cause)}
