"""The JSON file and the verdict of a comparison of checkpoints."""

from collections import Counter
from typing import Any

from msprobe_core.checkpoint.comparison import Finding, Weights
from msprobe_core.checkpoint.names import template
from msprobe_core.checkpoint.relations import FAULTS
from msprobe_core.io.cells import printable

_MOST_LINES = 20


def has_faults(findings: list[Finding]) -> bool:
    return any(finding.relation.status in FAULTS for finding in findings)


def as_json(findings: list[Finding], target: Weights, golden: Weights) -> dict[str, Any]:
    """The keys of mindstudio-probe, then ours."""
    entries = {}
    for ours, theirs, (status, detail, measured) in findings:
        weights = [side[name] for side, name in ((golden, theirs), (target, ours)) if name in side]
        shapes = list(dict.fromkeys(weight.shape for weight in weights))
        entries[theirs or ours] = {
            "l2": measured and measured.distance,
            "cos": measured and measured.cosine,
            "numel": weights[0].size,
            "shape": shapes[0] if len(shapes) == 1 else shapes,
            "status": status,
            "detail": detail,
            "target_name": ours or None,
            "golden_name": theirs or None,
        }
    return entries


def describe(findings: list[Finding]) -> str:
    """Each fault on a line; a harmless change once for all layers."""
    faults = [finding for finding in findings if finding.relation.status in FAULTS]
    counts = Counter(finding.relation.status for finding in findings)
    if faults:
        verdict = f"different: {len(faults)} of {len(findings)} weights need a look."
    elif counts["equal"] == len(findings):
        verdict = f"identical: all {len(findings)} weights are equal."
    else:
        verdict = f"equivalent: all {len(findings)} weights have the same values. Check that these changes are meant."
    changes = Counter(
        _line(Finding(template(ours), template(theirs), relation._replace(detail=_template_words(relation.detail))))
        if relation.status != "cast"
        else f"  {'cast':<11}{relation.detail}"
        for ours, theirs, relation in findings[len(faults) :]
        if relation.status != "equal"
    )
    lines = [verdict]
    for group in (list(map(_line, faults)), [line + f" (x{count})" * (count > 1) for line, count in changes.items()]):
        more = [f"  and {len(group) - _MOST_LINES} more"] * (len(group) > _MOST_LINES)
        lines += ["", *group[:_MOST_LINES], *more] if group else []
    lines += ["", ", ".join(f"{count} {status}" for status, count in counts.items()) + "."] * (len(counts) > 1)
    return "\n".join(map(printable, lines))


def _line(finding: Finding) -> str:
    ours, theirs, (status, detail, _) = finding
    names = [name for name in dict.fromkeys((ours, theirs)) if name and " + " not in name]
    return f"  {status:<11}{' <- '.join(names)}{': ' * bool(detail)}{detail}"


def _template_words(text: str) -> str:
    return " ".join(template(word) if "." in word else word for word in text.split())
