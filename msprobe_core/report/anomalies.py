"""A monitored run's anomalies, in words."""

import re

from msprobe_core.io.cells import printable
from msprobe_core.io.phrases import counted
from msprobe_core.monitor.alerts.analysis import Analysis
from msprobe_core.monitor.alerts.anomalies import Anomaly, is_communication
from msprobe_core.monitor.output.folders import RankFolder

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
    """It names the steps that it speaks of, if the output holds others too."""
    steps = f"steps {analysis.steps}" if analysis.steps.spans else ""
    if analysis.earlier:
        steps = " of ".join(filter(None, (steps or _monitored(analysis.folders), "the latest run")))
    if analysis.is_clear:
        return f"No anomaly was reported in {steps}." if steps else "No anomaly was reported."
    if not analysis.anomalies:
        return "Inconclusive: the output does not show that the run was healthy."
    first = analysis.anomalies[0]
    opening = f"In {steps}, it" if steps else "It"
    return f"{opening} first went wrong at step {first.step} on rank {first.rank}, in {first.name}."


def left_out(analysis: Analysis) -> list[str]:
    """What the folder holds beyond the steps and the run that were judged."""
    sentences = []
    if analysis.steps.spans:
        sentences.append(f"Left out by -s: all steps but {analysis.steps}{_with(analysis.in_other_steps)}.")
    if analysis.earlier:
        folders = f"{counted(len(analysis.earlier), 'folder')} of earlier runs"
        held = f" ({steps})" if (steps := _monitored(analysis.earlier)) else ""
        advice = "Give such a folder to see it."
        sentences.append(f"Left out: {folders}{held}{_with(analysis.in_earlier_runs)}. {advice}")
    return sentences


def _with(anomalies: list[Anomaly]) -> str:
    if not anomalies:
        return ""
    count = "1 anomaly" if len(anomalies) == 1 else f"{len(anomalies):,} anomalies"
    return f", with {count} from step {min(anomaly.step for anomaly in anomalies)} on"


def _monitored(folders: list[RankFolder]) -> str:
    """Empty if the folders do not say."""
    manifests = (folder.manifest() for folder in folders)
    spans = [manifest.watched for manifest in manifests if manifest and manifest.watched and manifest.watched.steps]
    if not spans:
        return ""
    return f"steps {min(span.first_step for span in spans)}-{max(span.last_step for span in spans)}"


def scope(analysis: Analysis) -> str:
    """What was looked at, so that an empty list is not taken for more than it is."""
    count, manifests = len(analysis.folders), [folder.manifest() for folder in analysis.folders]
    steps = f", in {monitored}" if (monitored := _monitored(analysis.folders)) else ""
    sentences = [f"The run has output from {counted(count, 'rank')}{steps}."] if count else []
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
    lines = [headline(analysis), scope(analysis), *left_out(analysis), *doubts(analysis)]
    if shown:
        table = [("step", "micro", "rank", "where", "what", "")]
        table += [(str(a.step), str(a.micro_step), str(a.rank), a.name, what(a), why(a)) for a in shown]
        widths = [max(map(len, column)) for column in zip(*table)]
        lines += ["", *("  ".join(map(str.ljust, row, widths)).rstrip() for row in table)]
    if more := len(analysis.anomalies) - len(shown):
        lines.append(f"... and {more:,} later ones, which may all be effects. -k lists more.")
    return "\n".join(map(printable, lines))
