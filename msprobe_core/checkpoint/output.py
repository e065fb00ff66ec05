"""The JSON files and the verdict of a comparison of checkpoints."""

import re
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

from msprobe_core.checkpoint.comparison import CheckpointComparison
from msprobe_core.checkpoint.consistency import paired_by_values_alone
from msprobe_core.checkpoint.findings import WeightFinding
from msprobe_core.checkpoint.names import pair_by_name, template
from msprobe_core.io.atomic import write_file
from msprobe_core.io.cells import printable
from msprobe_core.io.json_output import encode_json
from msprobe_core.io.phrases import first_of

_MOST_LINES = 20
_MOST_NAMES = 4


def write_results(comparison: CheckpointComparison, output: Path) -> str:
    """Returns the verdict, and where the files are."""
    left_out = {"golden": comparison.golden.left_out, "target": comparison.target.left_out}
    beside = output.with_name(f"{output.stem}.left_out.json")
    write_file(output, encode_json(_as_json(comparison), indent=2))
    write_file(beside, encode_json(left_out, indent=2))
    files = (
        f"Results: {output}, and all that was left out: {beside}" if any(left_out.values()) else f"Results: {output}"
    )
    return "\n".join(map(printable, [*_describe(comparison), files]))


def _as_json(comparison: CheckpointComparison) -> dict[str, Any]:
    """The keys of mindstudio-probe, then ours."""
    entries = {}
    for ours, theirs, (status, detail, measured), _ in comparison.findings:
        sides = ((comparison.golden.weights, theirs), (comparison.target.weights, ours))
        weights = [side[name] for side, name in sides if name in side]
        shapes = list(dict.fromkeys(weight.shape for weight in weights))
        entries[theirs or ours] = {
            "l2": measured and measured.distance,
            "cos": measured and measured.cosine,
            "numel": weights[0].size if weights else None,
            "shape": shapes[0] if len(shapes) == 1 else shapes or None,
            "status": status,
            "detail": detail,
            "target_name": ours or None,
            "golden_name": theirs or None,
        }
    unknown = dict.fromkeys(("l2", "cos", "numel", "shape", "status", "detail", "target_name", "golden_name"))
    doubts = {name: unknown | {"status": "unread", "detail": str(doubt)} for name, doubt in comparison.doubts.items()}
    return doubts | {name: entry for name, entry in entries.items() if name not in doubts}


def _describe(comparison: CheckpointComparison) -> list[str]:
    """Each fault and doubt on a line; a harmless change once for all layers."""
    findings, faults = comparison.findings, comparison.faults
    total = len(findings)
    verdict = {
        "diverged": f"different: {len(faults)} of {total} weights need a look.",
        "inconclusive": f"inconclusive: {total} weights agree, but not everything could be compared.",
        "identical": f"identical: all {total} weights are equal.",
        "close": f"equivalent: all {total} weights have the same values. Check that these changes are meant.",
    }[comparison.outcome]
    changes = Counter(_change(finding) for finding in findings[len(faults) :] if finding.relation.status != "equal")
    groups = [
        [_line(finding) for finding in faults],
        [f"  {'unread':<13}{doubt}" for doubt in comparison.doubts.values()],
        [f"{line} (x{count})" if count > 1 else line for line, count in changes.items()],
        _unconfirmed(comparison),
        _left_out(comparison),
    ]
    lines = [verdict]
    for group in filter(None, groups):
        lines += ["", *group[:_MOST_LINES]]
        if len(group) > _MOST_LINES:
            lines.append(f"  and {len(group) - _MOST_LINES} more")
    counts = Counter(finding.relation.status for finding in findings)
    if len(counts) > 1:
        lines += ["", ", ".join(f"{count} {status}" for status, count in counts.items()) + "."]
    return lines


def _unconfirmed(comparison: CheckpointComparison) -> list[str]:
    modules = paired_by_values_alone(comparison.findings, comparison.golden.weights)
    title = "These are paired by their values alone. The files cannot show a swap among them, so check each:"
    return [title, *(f"  {ours} <- {theirs}" for ours, theirs in modules)] if modules else []


def _left_out(comparison: CheckpointComparison) -> list[str]:
    """A line for each reason. Several entries under one key are named by that key."""
    by_reason: dict[str, list[str]] = defaultdict(list)
    for name, reason in (comparison.golden.left_out | comparison.target.left_out).items():
        by_reason[reason].append(name)
    lines = []
    for reason, names in by_reason.items():
        shown = list(dict.fromkeys(map(template, names)))
        if len(shown) > _MOST_NAMES:
            keys = [re.sub(r"(?<=/).*" if "/" in name else r"(?<=\.).*\..*", "*", name, count=1) for name in shown]
            shown = list(dict.fromkeys(keys))
        lines.append(f"  {'left out':<13}{first_of(shown, _MOST_NAMES)}: {reason}")
    return lines


def _change(finding: WeightFinding) -> str:
    ours, theirs, relation, _ = finding
    if relation.status == "cast" and pair_by_name([ours], [theirs]):
        return f"  {'cast':<13}{relation.detail}"
    detail = " ".join(template(word) if "." in word else word for word in relation.detail.split())
    return _line(WeightFinding(template(ours), template(theirs), relation._replace(detail=detail)))


def _line(finding: WeightFinding) -> str:
    ours, theirs, (status, detail, _), _ = finding
    names = " <- ".join(name for name in dict.fromkeys((ours, theirs)) if name and " + " not in name)
    return f"  {status:<13}{names}: {detail}" if detail else f"  {status:<13}{names}"
