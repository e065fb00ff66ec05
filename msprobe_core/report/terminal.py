"""The verdict on one screen."""

import os
import sys
import textwrap
from collections.abc import Iterator
from pathlib import Path

from msprobe_core.compare.verdict import Cause, Verdict
from msprobe_core.io.cells import printable
from msprobe_core.io.phrases import counted, first_of
from msprobe_core.report import PAGE, long_runs
from msprobe_core.report.causes import by_reason, where

_Line = list[tuple[str, str]]
"""Pieces of text, each with its style."""

_MOST_CAUSES = 3
_MOST_BRIEF = 8  # those after the first have only their place
_MOST_NOTES = 5
_STYLES = {"identical": "bold green", "close": "bold green", "diverged": "bold red", "inconclusive": "bold yellow"}


def _headline(verdict: Verdict) -> str:
    """One sentence that follows the verdict's word."""
    if verdict.trace is not None:
        return long_runs.headline(verdict, verdict.trace)
    if verdict.causes:
        return f"the first cause is in {where(verdict.causes[0])}"
    if verdict.tolerance and verdict.tolerance.was_needed:
        limit = verdict.tolerance.max_error
        return f"the runs differ by more than rounding, but the results are within max_error={limit:g}"
    return {
        "identical": "every compared tensor is the same",
        "close": "the runs differ only by rounding" + (" and quantisation" if verdict.quantised else ""),
    }.get(verdict.verdict, "no cause was found, but the dumps do not show that there is none")


def print_verdict(verdict: Verdict, output: Path | None, code: dict[str, str]) -> None:
    """`code` holds the text of source lines, by `file:line`."""
    if not ((sys.stdout and sys.stdout.isatty()) or os.environ.get("FORCE_COLOR")):
        print(verdict_text(verdict, output, code), flush=True)
        return
    from rich.console import Console
    from rich.text import Text

    console = Console(highlight=False, soft_wrap=True)
    for line in _lines(verdict, output, code, console.width):
        console.print(Text.assemble(*line))


def verdict_text(verdict: Verdict, output: Path | None, code: dict[str, str]) -> str:
    return "\n".join("".join(text for text, _ in line) for line in _lines(verdict, output, code, None)).rstrip()


def _lines(verdict: Verdict, output: Path | None, code: dict[str, str], width: int | None) -> Iterator[_Line]:
    yield [(verdict.verdict.upper(), _STYLES[verdict.verdict]), (f": {printable(_headline(verdict))}", "")]
    alike = by_reason(verdict.causes)
    for number, causes in enumerate(alike[:_MOST_BRIEF], 1):
        yield [(f"\n{number}. ", ""), (printable(causes[0].message), "bold")]
        place = [("in", where(causes[0]))] if number > 1 else []  # the headline has the first's
        rows = [row for row in _details(causes, code) if number <= _MOST_CAUSES or row[0] in ("source", "also in")]
        yield from _labelled(place + rows, width, indent=3)
    if len(alike) > _MOST_BRIEF:
        yield [(f"\n... and {len(alike) - _MOST_BRIEF} more in verdict.json", "")]
    yield []
    yield from _labelled(_summary(verdict, output), width)


def _details(causes: list[Cause], code: dict[str, str]) -> list[tuple[str, str]]:
    cause = causes[0]
    rows = [("call", cause.record), ("source", _short(cause.source)), ("", code.get(cause.source, ""))]
    if cause.golden_record:
        rows.append(("golden", f"{cause.golden_record}  {_short(cause.golden_source)}"))
    rows.append(("rule", f"{cause.rule}, confirmed on the golden inputs" if cause.confirmed else cause.rule))
    if cause.method:
        outcome = "another shape" if cause.other_shape else f"{cause.output_error:.1e}"
        rows.append(("error", f"{cause.input_error:.1e} going in, {outcome} coming out"))
    others = list(
        dict.fromkeys(
            (further.module or "the root") if further.rank == cause.rank else f"rank {further.rank}"
            for further in causes[1:]
        )
    )
    if others:
        rows.append(("also in", first_of(others, 4)))
    return [row for row in rows if row[1]]


def _summary(verdict: Verdict, output: Path | None) -> list[tuple[str, str]]:
    coverage = verdict.coverage
    steps, ranks = (len({getattr(part, axis) for part in verdict.parts}) for axis in ("step", "rank"))
    ranks = len(verdict.layout.target.ranks) if verdict.layout else ranks
    methods = ", ".join(sorted(verdict.methods, key=lambda method: -verdict.methods[method]))
    methods = " and ".join(methods.rsplit(", ", 1))
    compared = f"{counted(coverage.paired, 'record')} in {counted(steps, 'step')} of {counted(ranks, 'rank')}"
    rows = [("Compared", f"{compared}, from {methods}" if methods else compared)]
    if verdict.trace is not None:
        rows = [("Compared", long_runs.extent(verdict, verdict.trace))]
    if verdict.layout:
        rows.insert(0, ("Layout", verdict.layout.description))
    if verdict.quantised:
        rows.append(("Quantised", verdict.quantisation()))
    if coverage.target_only or coverage.golden_only:
        counts = f"{coverage.target_only} in the target, {coverage.golden_only} in the golden run"
        rows.append(("Unpaired", f"{counts}: the other run has no such call, so only later values are compared"))
    if any(result.error for result in verdict.results.values()):
        rows.append(("Errors", ", ".join(f"{kind} {result.error:.1e}" for kind, result in verdict.results.items())))
    if verdict.environment:
        differences = (f"{key} {ours} against {theirs}" for key, (ours, theirs) in verdict.environment.items())
        rows.append(("Setup", "; ".join(differences)))
    for label, sentences in (("Doubt", verdict.doubt_sentences()), ("Note", verdict.remarks())):
        rows += [(label, sentence) for sentence in sentences[:_MOST_NOTES]]
        if len(sentences) > _MOST_NOTES:
            rows.append((label, f"{len(sentences) - _MOST_NOTES} more in verdict.json"))
    if verdict.trace is not None:
        rows += long_runs.next_steps(verdict, verdict.trace)
    return rows + ([] if output is None else [("Report", str(output / PAGE))])


def _labelled(rows: list[tuple[str, str]], width: int | None, indent: int = 0) -> Iterator[_Line]:
    """A path is never split, so that it can be clicked or copied; in a log or a pipe, neither is a line."""
    margin = indent + max((len(label) for label, _ in rows), default=0) + 2
    for label, text in rows:
        lines = [printable(text)]
        if width is not None:
            lines = textwrap.wrap(lines[0], max(width - margin, 20), break_long_words=False, break_on_hyphens=False)
        yield [(f"{' ' * indent}{label}".ljust(margin), "dim"), (f"\n{' ' * margin}".join(lines), "")]


def _short(source: str) -> str:
    return source.removeprefix(f"{Path.cwd()}/")
