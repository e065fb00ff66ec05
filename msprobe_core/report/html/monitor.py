"""The page of a monitored run: its earliest anomalies, and trends by layer and step."""

import math
from pathlib import Path

from msprobe_core.io.cells import printable
from msprobe_core.monitor.alerts.analysis import Analysis
from msprobe_core.monitor.alerts.anomalies import Anomaly, is_communication
from msprobe_core.monitor.output.tables import type_of
from msprobe_core.monitor.output.trends import Series, read_trends, row_label
from msprobe_core.report import anomalies as words
from msprobe_core.report.html.shell import pack, write_html

_MOST_ANOMALIES = 200
_MOST_RANKS = 8
# The table that best shows what a check has found.
_EVIDENCE = {"no_grad": "grad_reduced"} | dict.fromkeys(("no_update", "untied", "replicas"), "param_updated")


def write_page(analysis: Analysis, path: Path) -> None:
    anomalies = analysis.anomalies[:_MOST_ANOMALIES]
    by_rank = {folder.rank: folder for folder in analysis.folders}
    ranks = [rank for rank in dict.fromkeys([*(anomaly.rank for anomaly in anomalies), *by_rank]) if rank in by_rank]
    damaged = {doubt.rank for doubt in analysis.doubts if doubt.reason == "unreadable"}
    ranks = [rank for rank in ranks if rank not in damaged]
    trends = read_trends([by_rank[rank] for rank in sorted(ranks[:_MOST_RANKS])], analysis.steps.spans)
    for tables in trends.tables.values():
        for series in (series for table in tables.values() for rows in table.values() for series in rows.values()):
            _shorten(series)
    write_html(
        path,
        "monitor.html.jinja",
        analysis=analysis,
        anomalies=anomalies,
        trends=trends,
        hidden_ranks=max(len(ranks) - _MOST_RANKS, 0),
        words=words,
        data=pack({"trends": trends, "marks": list(map(_mark, anomalies))}),
    )


def _shorten(series: Series) -> None:
    """Five digits are enough to draw, and JSON has NaN and Inf only as text."""
    for index, value in enumerate(series):
        if value is not None:
            series[index] = float(f"{value:.5g}") if math.isfinite(value) else str(value)  # type: ignore[assignment]


def _mark(anomaly: Anomaly) -> dict[str, int | str]:
    name = f"{anomaly.name}.{anomaly.kind}" if is_communication(anomaly.kind) else anomaly.name
    label = row_label(anomaly.vpp_stage, printable(name))  # as the CSV files spell it
    table = _EVIDENCE.get(anomaly.kind) or type_of(anomaly.kind)
    return {"rank": anomaly.rank, "step": anomaly.step, "table": table, "name": label}
