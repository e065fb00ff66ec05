"""The folders of the monitor's output: one for each rank of each run, named `Dec03_21-34-40-rank0-1a2b3c4d`."""

import re
import secrets
from collections.abc import Sequence
from datetime import datetime, timedelta, timezone
from pathlib import Path
from typing import NamedTuple

import msgspec

from msprobe_core.errors import MsprobeError

FORMAT = 1
MANIFEST = "run.json"
ANOMALY_FOLDER = "anomaly_detected"

_MONTHS = "Jan Feb Mar Apr May Jun Jul Aug Sep Oct Nov Dec".split()  # strftime would follow the locale
_PEER_ZONE = timezone(timedelta(hours=8))
_TIME = re.compile(rf"({'|'.join(_MONTHS)})(\d\d)_(\d\d)-(\d\d)-(\d\d)", re.IGNORECASE)
_FOLDER = re.compile(rf"(?P<time>{_TIME.pattern})-rank(?P<rank>\d+)-\w+")


class Watched(msgspec.Struct, kw_only=True):
    """What a rank has monitored so far."""

    ranks: list[int] = []
    """All ranks that are to be monitored."""
    start_iteration: int = 0
    steps: int = 0
    """How many steps gave any value."""
    first_step: int = 0
    last_step: int = 0
    checked_finite: int = 0
    """In how many of them the check `finite` ran."""
    skipped: int = 0
    """How many of them a loss scaler skipped."""
    losses: list[str] = []


class Manifest(msgspec.Struct, kw_only=True):
    """The content of run.json, which mindstudio-probe does not write."""

    format: int = FORMAT
    started: float = 0.0
    job: str = ""
    """Equal on all ranks of one launch."""
    rules: list[str] = []
    """The alert rules in force."""
    pp_stage: int = 0
    group_mates: list[int] = []
    watched: Watched | None = None
    """None in the folders of earlier releases."""


class RankFolder(NamedTuple):
    path: Path
    rank: int
    time: tuple[int, ...]

    def manifest(self) -> Manifest | None:
        """None for a folder that mindstudio-probe wrote."""
        try:
            manifest = msgspec.json.decode((self.path / MANIFEST).read_bytes(), type=Manifest)
        except (FileNotFoundError, msgspec.DecodeError):
            return None
        if manifest.format > FORMAT:
            raise MsprobeError(f"{self.path} was written by a newer msprobe (format {manifest.format}). Upgrade.")
        return manifest


def timestamp() -> str:
    now = datetime.now(_PEER_ZONE)
    return f"{_MONTHS[now.month - 1]}{now:%d_%H-%M-%S}"


def new_folder(root: Path, rank: int) -> Path:
    return root / f"{timestamp()}-rank{rank}-{secrets.token_hex(4)}"


def parse_time(text: str) -> tuple[int, ...]:
    match = _TIME.fullmatch(str(text).strip())
    if not match:
        raise MsprobeError(f"{text!r} is no time as in the names of the monitor's folders, such as Dec03_21-34-40.")
    return _MONTHS.index(match[1].capitalize()) + 1, *map(int, match.groups()[1:])


def find_folders(root: Path, first: str | None = None, last: str | None = None) -> list[RankFolder]:
    """The rank folders in `root`, or `root` if it is one, from the time `first` to the time `last`."""
    low, high = parse_time(first) if first else (), parse_time(last) if last else (13,)
    paths = [root] if _FOLDER.fullmatch(root.name) else sorted(root.glob("*-rank*"))
    named = [(path, match) for path in paths if (match := _FOLDER.fullmatch(path.name)) and path.is_dir()]
    folders = [RankFolder(path, int(match["rank"]), parse_time(match["time"])) for path, match in named]
    return [folder for folder in folders if low <= folder.time <= high]


def latest_run(folders: Sequence[RankFolder]) -> list[RankFolder]:
    """One folder for each rank of the run that began last, by rank."""
    noted = [(folder.manifest() or Manifest(), folder) for folder in folders]
    noted.sort(key=lambda pair: (pair[0].started, pair[1].time))
    if not noted:
        return []
    newest, newest_folder = noted[-1]
    launches = [(manifest.started, folder) for manifest, folder in noted if manifest.job == newest.job]
    # A rank that died before writing has only its folder of the previous launch. Leave out folders whose start is
    # nearer to that launch's than to the latest one's.
    starts = [started for started, folder in launches if folder.rank == newest_folder.rank]
    earliest = (starts[-2] + starts[-1]) / 2 if len(starts) > 1 else 0.0
    by_rank = {folder.rank: folder for started, folder in launches if started >= earliest}
    return [by_rank[rank] for rank in sorted(by_rank)]
