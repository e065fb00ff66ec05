"""The cards at the top of a page: one for each reason."""

from collections.abc import Callable, Iterable, Sequence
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
    suspects: Iterable[Cause] = (),
) -> dict[str, Any]:
    """The templates' variables for the causes.

    The verdict names a fault in its first step only. `suspects` are what each step blames by itself, and show where
    that fault acts again.
    """
    alike = by_reason(causes)
    cards = [Card(first, context(first), others) for first, *others in alike[:_MOST_CARDS]]
    numbers = {id(cause): number for number, group in enumerate(alike, 1) for cause in group}
    marks = [_for_scripts(cause, numbers[id(cause)], cause.step) for cause in causes]
    firsts = {(cause.rank, cause.module, cause.phase): cause for cause in reversed(causes)}
    recurring = set()
    for suspect in suspects:
        first = firsts.get((suspect.rank, suspect.module, suspect.phase))
        # A module's weights drift after any fault, which does not show that the fault still acts.
        if first and first.step < suspect.step and (suspect.rule != "weight" or first.rule == "weight"):
            marks.append(_for_scripts(suspect, numbers[id(first)], first.step))
            recurring.add(part_of(suspect))
    return {
        "recurring": recurring,
        "cards": cards,
        "more": len(alike) - len(cards),
        "blamed": set(map(part_of, causes)),
        "parts": {(cause.step, cause.rank): part_of(cause) for cause in causes},
        "causes": pack(marks),
    }


def _for_scripts(cause: Cause, number: int, since: int) -> dict[str, Any]:
    """`number` is that of its card, and `since` the step in which it was first blamed."""
    return asdict(cause) | {"number": number, "since": since, "measuredAt": measured_at(cause)}
