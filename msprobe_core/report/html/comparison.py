"""report.html for a comparison: the verdict, its causes, and the two runs to explore."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from msprobe_core.compare.combine.diagnosis import Diagnosis
from msprobe_core.compare.combine.layers import Layer
from msprobe_core.compare.verdict import Cause, Verdict
from msprobe_core.report.html.cards import cards_of
from msprobe_core.report.html.cause_details import CauseContext, contexts
from msprobe_core.report.html.excerpts import Excerpt, Place, decode, encode, label, within_budget
from msprobe_core.report.html.pair_data import comparison_table
from msprobe_core.report.html.shell import compile_templates, pack, render, write_html

_TEMPLATE = "comparison.html.jinja"


def excerpt(diagnosis: Diagnosis, step: int, rank: int) -> bytes:
    """All that the page needs of one step of one rank."""
    pairing = diagnosis.pairing
    records = sum(not call.is_frame for call in pairing.partner), *map(len, pairing.unpaired())
    place = {"step": step, "rank": rank, "merged": diagnosis.layout is not None, "records": records}
    packed = pack(comparison_table(diagnosis) | place)
    return encode(Excerpt([label(diagnosis.target), label(diagnosis.golden)], contexts(diagnosis), packed))


def compile_page() -> None:
    compile_templates(_TEMPLATE)


def write_page(path: Path, verdict: Verdict, excerpts: Mapping[Place, bytes], layers: Sequence[Layer] = ()) -> None:
    """`excerpts` is by step and rank. Where not all fit, those with causes come first, then those that differ most."""
    parts = sorted(verdict.parts, key=lambda part: (part.verdict != "diverged", part.step, -part.largest_error))
    order = [verdict.part_of(cause) for cause in verdict.causes] + [(part.step, part.rank) for part in parts]
    decoded = {place: decode(excerpts[place]) for place in dict.fromkeys(order) if place in excerpts}

    def context(cause: Cause) -> CauseContext | None:
        part = decoded.get(verdict.part_of(cause))
        return part.contexts.get(cause.record) if part else None

    write_html(
        path,
        _TEMPLATE,
        verdict=verdict,
        layers=layers if any(layer.own_error or layer.own_gradient_error for layer in layers) else (),
        runs=next((part.runs for part in decoded.values()), []),
        outcomes={(part.step, part.rank): part.verdict for part in verdict.parts},
        tables=within_budget({place: part.table for place, part in decoded.items()}),
        **cards_of(verdict.causes, context, verdict.part_of),
    )


def verdict_html(verdict: Verdict) -> str:
    """A fragment for a notebook. It has no script, and its styles reach nothing around it."""
    return render("notebook.html.jinja", verdict=verdict, **cards_of(verdict.causes, lambda _: None))
