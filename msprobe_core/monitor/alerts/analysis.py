"""Gather what a monitored run found on all its ranks, and what keeps it from being an all-clear."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from msprobe_core.account import Doubt, is_clear, outcome_of
from msprobe_core.errors import MsprobeError
from msprobe_core.io.text import read_text
from msprobe_core.monitor.alerts.anomalies import ANOMALY_FILE, Anomaly, in_causal_order, read_anomalies
from msprobe_core.monitor.alerts.replicas import compare_replicas
from msprobe_core.monitor.alerts.stored import StoredTables
from msprobe_core.monitor.output.folders import ANOMALY_FOLDER, MANIFEST, RankFolder, Watched, find_folders, latest_run
from msprobe_core.record.config import Selection


class Analysis(NamedTuple):
    folders: list[RankFolder]
    """The folders of the latest run, by rank."""
    earlier: list[RankFolder]
    """Those of earlier runs, such as the one from which the latest has resumed."""
    anomalies: list[Anomaly]
    """In causal order."""
    doubts: list[Doubt]
    steps: Selection
    """Those that were asked for."""
    in_other_steps: list[Anomaly]
    in_earlier_runs: list[Anomaly]

    @property
    def is_clear(self) -> bool:
        return is_clear(outcome_of(self.anomalies, self.doubts, differs=False))


def analyse(path: Path, steps: Selection | None = None, reads_tables: bool = True) -> Analysis:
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
    doubts = _folder_doubts(path, everything, folders)
    found = [anomaly for file in files for anomaly in _read_anomalies(file, doubts)]
    found += compare_replicas(folders, doubts)
    reported = {(anomaly.rank, anomaly.step) for anomaly in found}
    for folder in folders:
        manifest = folder.manifest()
        watched = manifest.watched if manifest else None
        stored = StoredTables.read(folder) if reads_tables else None
        if stored is not None:
            doubts += stored.doubts
            if watched is None or watched.checked_finite < watched.steps:
                found += [new for new in stored.anomalies(folder.rank) if (new.rank, new.step) not in reported]
        doubts += _rank_doubts(folder, watched, stored, steps)
    if not folders and not found:
        message = f"{path} does not show that anything was monitored"
        doubts.append(Doubt("nothing_monitored", message, "give the folder that holds the ranks' own folders"))
    steps = steps or Selection()
    chosen = in_causal_order(anomaly for anomaly in found if anomaly.step in steps)
    others = [anomaly for anomaly in found if anomaly.step not in steps]
    earlier = [folder for folder in everything if folder not in folders]
    return Analysis(folders, earlier, chosen, doubts, steps, others, _reported_in(earlier))


def _reported_in(folders: list[RankFolder]) -> list[Anomaly]:
    """Earlier runs are not judged, so damage to their files is no doubt about the latest."""
    found = []
    for folder in folders:
        with suppress(OSError, MsprobeError):
            found += read_anomalies(folder.path / ANOMALY_FILE)
    return found


def _read_anomalies(file: Path, doubts: list[Doubt]) -> list[Anomaly]:
    anomalies = read_anomalies(file)
    if not anomalies and not read_text(file).strip().endswith("}"):
        doubts.append(Doubt("unreadable", f"{file} is cut off within its first anomaly", "see the job's log"))
    return anomalies


def _folder_doubts(path: Path, everything: list[RankFolder], latest: list[RankFolder]) -> list[Doubt]:
    # Without its manifest a folder passes for the oldest, though it may be the latest.
    doubts = [
        Doubt("unreadable", f"{folder.path / MANIFEST} is damaged", "copy it again, or move its folder away")
        for folder in everything
        if (folder.path / MANIFEST).exists() and folder.manifest() is None
    ]
    manifests = [folder.manifest() for folder in latest if folder.path != path]  # one rank's folder is asked for alone
    expected = {rank for manifest in manifests if manifest and manifest.watched for rank in manifest.watched.ranks}
    if missing := sorted(expected - {folder.rank for folder in latest}):
        message = f"there is no output of rank {', '.join(map(str, missing[:8]))}{', ...' if missing[8:] else ''}"
        doubts.append(Doubt("missing_ranks", message, "gather the folders of all ranks in one place"))
    return doubts


def _rank_doubts(
    folder: RankFolder, watched: Watched | None, stored: StoredTables | None, steps: Selection | None
) -> list[Doubt]:
    def doubt(reason: str, message: str, remedy: str = "") -> Doubt:
        return Doubt(reason, f"on rank {folder.rank}, {message}", remedy, rank=folder.rank)

    doubts = [doubt("lost_values", loss) for loss in watched.losses] if watched else []
    manifest = folder.manifest()
    had_nan_rule = manifest is not None and "anomalynan" in map(str.lower, manifest.rules)
    recorded: Iterable[int]
    if watched is not None and not watched.steps:
        if watched.ranks and folder.rank not in watched.ranks:
            return doubts
        remedy = "see that the optimizer steps, and that `start_step` and `targets` fit the run"
        return [*doubts, doubt("nothing_monitored", "nothing was monitored", remedy)]
    if stored is not None and stored.steps:
        recorded = stored.steps
    elif watched is not None:
        recorded = range(watched.first_step, watched.last_step + 1)
    elif stored is not None and not (had_nan_rule and any(folder.path.glob("events.out.tfevents.*"))):
        return [doubt("nothing_monitored", "no CSV file shows that anything was monitored", "monitor the run again")]
    else:
        return doubts
    if steps is not None and not any(step in steps for step in recorded):
        doubts.append(doubt("missing_steps", "none of the chosen steps was monitored", "choose others with -s"))
    if watched is not None and watched.skipped == watched.steps:
        doubts.append(doubt("all_skipped", "the gradients overflowed in every monitored step", "monitor more steps"))
    if watched is not None and not (watched.checked_finite or had_nan_rule) and stored is not None and not stored.steps:
        doubts.append(doubt("not_checked", "nothing looked for NaN or Inf", "add `finite` to `checks`"))
    return doubts
