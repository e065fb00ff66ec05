"""A monitored run's anomalies, in words."""

import re

from msprobe_core.io.cells import printable
from msprobe_core.io.phrases import counted
from msprobe_core.monitor.alerts.analysis import Analysis
from msprobe_core.monitor.alerts.anomalies import Anomaly, is_communication

_MOST_DOUBTS = 5
_NUMBER = r"-?(?:nan|inf|\d+(?:\.\d+)?(?:e[-+]?\d+)?)"
_RULE = re.compile(
    rf"Rule (?P<rule>\S+) reports anomaly signal in .*'(?P<op>\w+)'\) at step \d+, current value (?P<value>{_NUMBER})"
    rf"(?:, history mean (?P<history>{_NUMBER}))?\."
)
_KINDS = {
    "actv": "activation",
    "actv_grad": "gradient",
    "acc_grad": "gradient before reduction",
    "pre_grad": "gradient before reduction",
    "post_grad": "reduced gradient",
    "exp_avg": "first moment",
    "exp_avg_sq": "second moment",
    "param_origin": "weight before the step",
    "param_updated": "weight after the step",
    "master": "master weight after the step",
    "no_grad": "no gradient",
    "no_update": "not updated",
    "replicas": "replicas differ",
}


def what(anomaly: Anomaly) -> str:
    return "communication" if is_communication(anomaly.kind) else _KINDS.get(anomaly.kind, anomaly.kind)


def why(anomaly: Anomaly) -> str:
    """The message, without the part of a rule's that repeats the place."""
    match = _RULE.fullmatch(anomaly.message)
    if match is None:
        return anomaly.message
    history = f", against a history of {float(match['history']):.4g}" if match["history"] else ""
    return f"Its {match['op']} is {float(match['value']):.4g}{history} ({match['rule']})."


def headline(analysis: Analysis) -> str:
    if analysis.is_clear:
        return "No anomaly was reported."
    if not analysis.anomalies:
        return "Inconclusive: the output does not show that the run was healthy."
    first = analysis.anomalies[0]
    return f"It first went wrong at step {first.step} on rank {first.rank}, in {first.name}."


def scope(analysis: Analysis) -> str:
    """What was looked at, so that an empty list is not taken for more than it is."""
    count, manifests = len(analysis.folders), [folder.manifest() for folder in analysis.folders]
    sentences = [f"The run has output from {counted(count, 'rank')}."] if count else []
    if analysis.passed_over:
        sentences.append(f"It is the latest; {analysis.passed_over} more folder(s) belong to earlier runs.")
    if manifests and all(manifest and not manifest.rules for manifest in manifests):
        sentences.append("No alert rule was set, so spikes went unreported: see `alert` in docs/monitor.md.")
    if skipped := max((manifest.watched.skipped for manifest in manifests if manifest and manifest.watched), default=0):
        sentences.append(f"A loss scaler skipped {skipped} step(s), whose gradients overflowed.")
    return " ".join(sentences)


def doubts(analysis: Analysis) -> list[str]:
    lines = [f"Doubt: {doubt}." for doubt in analysis.doubts[:_MOST_DOUBTS]]
    if more := len(analysis.doubts) - len(lines):
        lines.append(f"... and {more:,} more doubts.")
    return lines


def describe(analysis: Analysis, limit: int) -> str:
    shown = analysis.anomalies[:limit]
    lines = [headline(analysis), scope(analysis), *doubts(analysis)]
    if shown:
        table = [("step", "micro", "rank", "where", "what", "")]
        table += [(str(a.step), str(a.micro_step), str(a.rank), a.name, what(a), why(a)) for a in shown]
        widths = [max(map(len, column)) for column in zip(*table)]
        lines += ["", *("  ".join(map(str.ljust, row, widths)).rstrip() for row in table)]
    if more := len(analysis.anomalies) - len(shown):
        lines.append(f"... and {more:,} later ones, which may all be effects. -k lists more.")
    return "\n".join(map(printable, lines))
