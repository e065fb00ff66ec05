"""Find the steps and ranks under a path that a user gave."""

import re
from dataclasses import dataclass
from pathlib import Path

from msprobe_core.dump.kernels import find_iterations
from msprobe_core.dump.tensors.store import TENSOR_FOLDER
from msprobe_core.dump.writer import JOURNAL
from msprobe_core.errors import MsprobeError, did_you_mean

_STEP = re.compile(r"step(\d+)")
_STARTED = re.compile(rb'"started": ?(\d+\.?\d*)')
_BESIDE_A_DUMP = (JOURNAL, "stack.json", "construct.json", TENSOR_FOLDER)
_RANK = re.compile(r"rank(\d*)|proc\d+")


@dataclass(frozen=True, order=True)
class Location:
    """Where the dump of one step of one rank lies."""

    step: int
    rank: int
    path: Path
    """Its dump.json or debug.json. Only the journal beside it exists if the step never ended.

    In a dump of kernels, it is a folder.
    """


def find_dumps(path: Path) -> list[Location]:
    """The dumps at `path`: a dump.json, a rank folder, a step folder or a whole dump."""
    try:
        if not path.exists():
            near = [entry.name for entry in path.parent.iterdir()] if path.parent.is_dir() else []
            raise MsprobeError(f"{path} does not exist.{did_you_mean(path.name, near) or ' Check the path.'}")
        file = path if path.is_file() else _dump_file(path)
        found = [_locate(file)] if file else _in_step(path) or _newest_run(path) or _in_root(path / "pynative")
        found = found or [Location(*at) for root in (path, path / "graph") for at in find_iterations(root)]
    except OSError as error:
        raise MsprobeError(f"Cannot read {error.filename}: {error.strerror}. Check the path.") from None
    if not found:
        raise MsprobeError(
            f"{path} holds no dump. Give the `dump_path` of a recording, or a step folder, rank folder or dump.json"
            " inside it."
        )
    return sorted(found)


def _dump_file(folder: Path) -> Path | None:
    for name in ("dump.json", "debug.json"):
        if (folder / name).is_file():
            return folder / name
    # A rank that has lost its dump.json must be reported, not overlooked.
    return folder / "dump.json" if any((folder / name).exists() for name in _BESIDE_A_DUMP) else None


def _locate(file: Path) -> Location:
    folder = file.absolute().parent
    step, rank = _STEP.fullmatch(folder.parent.name), _RANK.fullmatch(folder.name)
    return Location(int(step[1]) if step else 0, int(rank[1] or 0) if rank else 0, file)


def _in_step(step: Path) -> list[Location]:
    files = [_dump_file(folder) for folder in step.iterdir() if _RANK.fullmatch(folder.name)]
    # mindstudio-probe names a lone process's folder by its id, so reruns pile up side by side: the newest counts.
    oldest_first = sorted(filter(None, files), key=lambda file: file.parent.stat().st_mtime)
    return list({location.rank: location for location in map(_locate, oldest_first)}.values())


def _newest_run(root: Path) -> list[Location]:
    """A process that found another one recording into `root` writes to `concurrent/`; the later run counts."""
    runs = [run for run in map(_in_root, [root, *root.glob("concurrent/*")]) if run]
    return max(runs, key=_started) if len(runs) > 1 else next(iter(runs), [])


def _started(run: list[Location]) -> float:
    """From the first header that is left, since copying and unpacking change the times of files."""
    for location in sorted(run):
        for file in filter(Path.exists, (location.path, location.path.with_name(JOURNAL))):
            with file.open("rb") as stream:
                match = _STARTED.search(stream.read(1024))
            return float(match[1]) if match else 0.0
    return 0.0


def _in_root(root: Path) -> list[Location]:
    steps = [step for step in root.iterdir() if _STEP.fullmatch(step.name) and step.is_dir()] if root.is_dir() else []
    return [location for step in steps for location in _in_step(step)]
