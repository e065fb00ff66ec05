"""Gather what a monitored run found on all its ranks."""

from pathlib import Path
from typing import NamedTuple

from msprobe_core.errors import MsprobeError
from msprobe_core.monitor.alerts.anomalies import ANOMALY_FILE, Anomaly, in_causal_order, read_anomalies
from msprobe_core.monitor.alerts.replicas import compare_replicas
from msprobe_core.monitor.output.folders import ANOMALY_FOLDER, RankFolder, find_folders, latest_run
from msprobe_core.record.config import Selection


class Analysis(NamedTuple):
    folders: list[RankFolder]
    """The folders of the latest run, by rank."""
    passed_over: int
    """How many folders belong to earlier runs."""
    anomalies: list[Anomaly]
    """In causal order."""


def analyse(path: Path, steps: Selection | None = None) -> Analysis:
    """`path` is the monitor's output folder, its `anomaly_detected`, or one rank's folder."""
    if not path.is_dir():
        raise MsprobeError(f"{path} is not a folder. Give the monitor's output folder, such as ./monitor_output.")
    path = path.resolve()
    everything = find_folders(path.parent if path.name == ANOMALY_FOLDER else path)
    folders = latest_run(everything)
    files = [file for folder in folders if (file := folder.path / ANOMALY_FILE).exists()]
    if not files and not any(folder.manifest() for folder in folders):
        files = sorted([*path.glob(f"rank*/{ANOMALY_FILE}"), *path.glob(f"{ANOMALY_FOLDER}/rank*/{ANOMALY_FILE}")])
    if not files and not folders and path.name != ANOMALY_FOLDER:
        raise MsprobeError(
            f"{path} holds no output of the monitor. Give the run's MONITOR_OUTPUT_DIR, or its ./monitor_output."
        )
    found = [*(anomaly for file in files for anomaly in read_anomalies(file)), *compare_replicas(folders)]
    chosen = [anomaly for anomaly in found if steps is None or anomaly.step in steps]
    return Analysis(folders, len(everything) - len(folders), in_causal_order(chosen))
