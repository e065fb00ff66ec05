"""The few lines that a check leaves in the terminal."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from msprobe_core.check.output.result_files import Row
from msprobe_core.io.cells import printable

_MOST_OPS = 15
_SCORE = re.compile(r"([\d,.]+) times")


def _failures(rows: Mapping[str, Row]) -> list[str]:
    return [name for name, row in rows.items() if "error" in row[:2]]


def is_all_clear(rows: Mapping[str, Row]) -> bool:
    """Judging nothing is no all-clear."""
    return not _failures(rows) and any(row.forward == "pass" for row in rows.values())


def summarise(rows: Mapping[str, Row], sources: Mapping[str, str], result: Path, scripts: Path | None) -> str:
    """`sources` gives the line that made each call."""
    failed = _failures(rows)
    skipped = {name: row for name, row in rows.items() if row.forward == "SKIP"}
    judged = len(rows) - len(skipped)
    outcome = f"{len(failed)} failed" if failed else "none failed" if judged else "nothing is known of the ops"
    lines = [f"{judged} of {len(rows)} calls judged: {outcome}."]
    by_op = _grouped(failed, _op)
    totals = Counter(_op(name) for name in rows if name not in skipped)
    for op, names in list(by_op.items())[:_MOST_OPS]:
        worst = max(names, key=lambda name: _severity(rows[name]))
        lines += ["", f"  {op}: {len(names)} of {totals[op]} calls fail", f"    {worst}: {rows[worst].message}"]
        places = Counter(filter(None, map(sources.get, names)))
        lines += [f"    called at {place}" for place, _ in places.most_common(3)]
    if len(by_op) > _MOST_OPS:
        lines += ["", f"  and {len(by_op) - _MOST_OPS} more ops"]
    partly = {name: row for name, row in rows.items() if row.forward == "pass" and row.backward == "SKIP"}
    for title, group in (("Skipped", skipped), ("Judged forward only", partly)):
        lines += ["", f"{title}: {len(group)}", *_reasons(group)] if group else []
    lines += ["", f"Results: {result}"]
    if failed and scripts is not None and scripts.is_dir():
        lines.append(f"Scripts that reproduce the failures: {scripts}")
    return "\n".join(map(printable, lines))


def _reasons(rows: Mapping[str, Row]) -> list[str]:
    names = _grouped(rows, lambda name: rows[name].message.partition(" (")[0])
    lines = []
    for reason, group in sorted(names.items(), key=lambda item: -len(item[1])):
        ops = list(_grouped(group, _op))
        lines.append(f"  {len(group):>5}  {reason} ({', '.join(ops[:3])}{', ...' * (len(ops) > 3)})")
    return lines


def _grouped(names: Iterable[str], key: Callable[[str], str]) -> dict[str, list[str]]:
    groups = defaultdict(list)
    for name in names:
        groups[key(name)].append(name)
    return groups


def _op(name: str) -> str:
    return name.rpartition(".")[0]


def _severity(row: Row) -> float:
    """A failure that has no figure, such as a NaN or a crash, is the worst."""
    return max((float(score.replace(",", "")) for score in _SCORE.findall(row.message)), default=float("inf"))
