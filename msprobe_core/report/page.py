"""report.html: the verdict, its causes, and the two runs to explore."""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from msprobe_core.compare.diagnosis import Diagnosis
from msprobe_core.compare.verdict import Cause, Verdict
from msprobe_core.report.page_causes import Context, contexts, short_source
from msprobe_core.report.page_excerpts import Excerpt, Place, decode, encode, label, within_budget
from msprobe_core.report.page_tables import comparison_table
from msprobe_core.report.shell import pack, render, write_html

_MOST_CARDS = 12


class Card(NamedTuple):
    cause: Cause
    context: Context | None
    alike: list[Cause]
    """Later causes with the same reason."""


def excerpt(diagnosis: Diagnosis, step: int, rank: int) -> bytes:
    """All that the page needs of one step of one rank."""
    table = comparison_table(diagnosis) | {"step": step, "rank": rank}
    return encode(Excerpt([label(diagnosis.target), label(diagnosis.golden)], contexts(diagnosis), pack(table)))


def write_page(path: Path, verdict: Verdict, excerpts: Mapping[Place, bytes]) -> None:
    """`excerpts` is by step and rank. Where not all fit, those with causes come first, then those that differ most."""
    parts = sorted(verdict.parts, key=lambda part: (part.verdict != "diverged", part.step, -part.largest_error))
    order = [(one.step, one.rank) for one in verdict.causes] + [(part.step, part.rank) for part in parts]
    decoded = {place: decode(excerpts[place]) for place in dict.fromkeys([*order, *excerpts]) if place in excerpts}
    blamed = [(cause.step, cause.rank, cause.record, cause.phase, cause.message) for cause in verdict.causes]
    write_html(
        path,
        "comparison.html.jinja",
        runs=next((one.runs for one in decoded.values()), []),
        tables=within_budget(decoded),
        causes=pack(blamed),
        blamed={(cause.step, cause.rank) for cause in verdict.causes},
        **_summary(verdict, decoded),
    )


def verdict_html(verdict: Verdict) -> str:
    """A fragment for a notebook. It has no script, and its styles reach nothing around it."""
    return render("notebook.html.jinja", **_summary(verdict, {}))


def _summary(verdict: Verdict, excerpts: Mapping[Place, Excerpt]) -> dict[str, Any]:
    alike: dict[tuple[str, str], list[Cause]] = defaultdict(list)
    for cause in verdict.causes:
        alike[cause.phase, cause.message].append(cause)
    cards = []
    for cause, *others in list(alike.values())[:_MOST_CARDS]:
        part = excerpts.get((cause.step, cause.rank))
        cards.append(Card(cause, part.contexts.get(cause.record) if part else None, others))
    return {"verdict": verdict, "cards": cards, "more": len(alike) - len(cards), "short_source": short_source}
