"""The few lines that a check leaves in the terminal."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

from msprobe_core.account import Doubt
from msprobe_core.check.output.account import doubts_of, failures, is_excused, left_out
from msprobe_core.check.output.result_files import ResultRow
from msprobe_core.io.cells import printable
from msprobe_core.numerics.grouping import grouped

_MOST_OPS = 15
_SCORE = re.compile(r"([\d,.]+) times")


def summarise(
    rows: Mapping[str, ResultRow],
    sources: Mapping[str, str],
    result: Path,
    scripts: Path | None,
    doubts: Sequence[Doubt] = (),
) -> str:
    """`sources` gives the line that made each call, and `doubts` are those that concern no single call."""
    failed, of_calls = failures(rows), doubts_of(rows)
    skipped = {name for name, row in rows.items() if row.forward == "SKIP"}
    judged = len(rows) - len(skipped)
    if failed:
        outcome = f"{len(failed)} failed"
    elif not judged:
        outcome = "nothing is known of the ops"
    elif doubts or of_calls:
        outcome = "inconclusive. No judged call failed, but see the doubts below"
    else:
        outcome = "none failed"
    lines = [f"{judged} of {len(rows)} calls judged: {outcome}."]
    by_op = grouped(failed, _op)
    totals = Counter(_op(name) for name in rows if name not in skipped)
    for op, names in list(by_op.items())[:_MOST_OPS]:
        worst = max(names, key=lambda name: _severity(rows[name]))
        lines += ["", f"  {op}: {len(names)} of {totals[op]} calls fail", f"    {worst}: {rows[worst].message}"]
        places = Counter(filter(None, map(sources.get, names)))
        lines += [f"    called at {place}" for place, _ in places.most_common(3)]
    if len(by_op) > _MOST_OPS:
        lines += ["", f"  and {len(by_op) - _MOST_OPS} more ops"]
    excused = {reason: names for reason, names in left_out(rows).items() if is_excused(reason)}
    if skipped:
        lines += ["", f"Skipped: {len(skipped)}"]
    if excused:
        lines += ["", "Left out in whole or in part, with no doubt:"]
    for reason, names in excused.items():
        ops = list(grouped(names, _op))
        lines.append(f"  {len(names):>5}  {reason} ({', '.join(ops[:3])}{', ...' if ops[3:] else ''})")
    if doubts or of_calls:
        lines += ["", "Doubts:", *(f"  {doubt}" for doubt in (*doubts, *of_calls))]
    lines += ["", f"Results: {result}"]
    if failed and scripts is not None and scripts.is_dir():
        lines.append(f"Scripts that reproduce the failures: {scripts}")
    return "\n".join(map(printable, lines))


def _op(name: str) -> str:
    return name.rpartition(".")[0]


def _severity(row: ResultRow) -> float:
    """A failure that has no figure, such as a NaN or a crash, is the worst."""
    return max((float(score.replace(",", "")) for score in _SCORE.findall(row.message)), default=float("inf"))
