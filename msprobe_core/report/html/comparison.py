"""report.html for a comparison: the verdict, its causes, and the two runs to explore."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, cast

from msgspec.structs import replace

from msprobe_core.compare.combine.layers import Layer
from msprobe_core.compare.verdict import Cause, Part, Verdict
from msprobe_core.io.atomic import write_file
from msprobe_core.report.beyond_rounding import ObservedColumns
from msprobe_core.report.html import wording
from msprobe_core.report.html.cards import cards_of
from msprobe_core.report.html.cause_details import CauseContext, contexts
from msprobe_core.report.html.excerpts import Excerpt, Place, decode, encode, label, within_budget
from msprobe_core.report.html.gallery import step_pictures
from msprobe_core.report.html.pair_data import comparison_table
from msprobe_core.report.html.shell import pack, render, write_html
from msprobe_core.report.precision_plan import PrecisionPlan

if TYPE_CHECKING:
    from msprobe_core.compare.combine.aligned import AlignedDiagnosis

_LAYER_FIGURES = ("accumulated_error", "own_gradient_error", "effect")  # a column is shown if any layer has it


def excerpt(observed: ObservedColumns, step: int, rank: int) -> bytes:
    """All that the page needs of one step of one rank."""
    diagnosis, pairing = observed.diagnosis, observed.diagnosis.pairing
    records = sum([not call.is_frame for call in pairing.partner]), *map(len, pairing.unpaired)
    place = {"step": step, "rank": rank, "merged": diagnosis.layout is not None, "records": records}
    packed = pack(comparison_table(observed) | place)
    levels = ["", ""]
    if diagnosis.layout is not None:
        levels = [run.files.level for run in cast("AlignedDiagnosis", diagnosis).alignment.merger.runs]
    runs = list(map(label, (diagnosis.target, diagnosis.golden), levels))
    return encode(Excerpt(runs, contexts(diagnosis), packed, step_pictures(observed)))


def write_page(
    path: Path,
    verdict: Verdict,
    excerpts: Mapping[Place, bytes],
    layers: Sequence[Layer] = (),
    suspects: Sequence[Cause] = (),
    names: Sequence[str] = (),
) -> None:
    """`excerpts` is by step and rank. Where not all fit, those with causes come first, then those that differ most.

    `names` are shown in place of the runs' folders.
    """
    parts = sorted(verdict.parts, key=lambda part: (part.verdict != "diverged", part.step, -part.largest_error))
    causes = verdict.causes or (verdict.tolerance.accepted if verdict.tolerance else [])
    order = [verdict.part_of(cause) for cause in causes] + [(part.step, part.rank) for part in parts]
    decoded = {place: decode(excerpts[place]) for place in dict.fromkeys(order) if place in excerpts}

    def context(cause: Cause) -> CauseContext | None:
        part = decoded.get(verdict.part_of(cause))
        return part.contexts.get(cause.record) if part else None

    runs = next((part.runs for part in decoded.values()), [])
    tables = within_budget({place: part.table for place, part in decoded.items()})
    write_html(
        path,
        "comparison.html.jinja",
        verdict=verdict,
        layers=layers if any(layer.own_error or layer.own_gradient_error for layer in layers) else (),
        layer_bases={layer.basis for layer in layers},
        layer_figures={name for name in _LAYER_FIGURES if any(getattr(layer, name) is not None for layer in layers)},
        runs=[replace(run, name=name) for run, name in zip(runs, names)] or runs,
        outcomes={(part.step, part.rank): part.verdict for part in verdict.parts},
        figures={(part.step, part.rank): _errors_of(part) for part in verdict.parts},
        tables=tables,
        pictures=within_budget({place: decoded[place].pictures for place in tables}, sum(map(len, tables.values()))),
        **cards_of(causes, context, verdict.part_of, suspects),
    )


def _errors_of(part: Part) -> dict[str, float]:
    return {wording.result_name(kind): result.error for kind, result in part.results.items()}


def add_plan(path: Path, plan: PrecisionPlan) -> None:
    """Put it into a page that has been written, in place of any earlier plan."""
    before, _, rest = path.read_text(encoding="utf-8").partition("<!--plan-->")
    section = render("plan.html.jinja", plan=plan, listed=json.dumps(plan.modules, ensure_ascii=False))
    write_file(path, f"{before}<!--plan-->{section}<!--/plan-->{rest.partition('<!--/plan-->')[2]}")


class InlinePage:
    """A notebook shows it as the whole report."""

    def __init__(self, path: Path) -> None:
        self.html = path.read_text(encoding="utf-8")

    def _repr_html_(self) -> str:
        # Without a base of its own, a link within the frame would lead to the notebook's address.
        return render("inline.html.jinja", page=self.html.replace("<head>", '<head><base href="about:srcdoc">', 1))


def verdict_html(verdict: Verdict, code: Mapping[str, str], golden_code: Mapping[str, str]) -> str:
    """A fragment for a notebook. It has no script, and its styles reach nothing around it."""
    cards = cards_of(verdict.causes, lambda _: None)
    return render("notebook.html.jinja", verdict=verdict, code=code, golden_code=golden_code, **cards)
