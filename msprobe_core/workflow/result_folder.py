"""The output folder: it holds the whole result of the latest comparison, or none."""

import logging
import re
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from msprobe_core.errors import MsprobeError
from msprobe_core.io.locks import locked_folder
from msprobe_core.report import PAGE
from msprobe_core.report.precision_plan import PRECISION_PLAN
from msprobe_core.report.tables.layers import LAYERS

log = logging.getLogger("msprobe")

VERDICT = "verdict.json"

_FIXED_NAMES = (VERDICT, PAGE, LAYERS, PRECISION_PLAN)
_EARLIER = "earlier"
_TIME = "%Y%m%d%H%M%S"


class Staging(NamedTuple):
    """A hidden folder inside the output folder, whose files move up once all are whole."""

    folder: Path
    stamp: str

    @property
    def drafts(self) -> Path:
        return self.folder / "drafts"


@contextmanager
def staging(output: Path, suffix: str) -> Iterator[Staging]:
    """Earlier results are set aside first, so that a failed comparison leaves no verdict to be taken for its own."""
    if output.exists() and not output.is_dir():
        raise MsprobeError(f"{output} is a file, and the results need a folder. Choose another output path.")
    is_new = not output.exists()
    output.mkdir(parents=True, exist_ok=True)
    with locked_folder(output):
        stamp = _unused_stamp(output)
        _archive(output, suffix, stamp)
        # The stamp in this name keeps a comparison that runs at the same time from choosing it too.
        stage = Staging(Path(tempfile.mkdtemp(".partial", f".compare_{stamp}.", output.absolute())), stamp)
    try:
        stage.folder.chmod(output.stat().st_mode & 0o7777)  # a cluster's workers may run as another user
        stage.drafts.mkdir()
        stage.drafts.chmod(stage.folder.stat().st_mode & 0o7777)
        yield stage
        _publish(stage, output, suffix)
    finally:
        shutil.rmtree(stage.folder, ignore_errors=True)
        if is_new:
            with suppress(OSError):  # it is not empty
                output.rmdir()


def page_of_one_run(output: Path) -> Path:
    """The page of a comparison in the same folder is kept."""
    return output / ("one_run.html" if (output / VERDICT).exists() else PAGE)


def _publish(stage: Staging, output: Path, suffix: str) -> None:
    with locked_folder(output):
        if archive := _archive(output, suffix, stage.stamp):
            log.warning("msprobe: another comparison wrote to %s meanwhile. Its results are in %s.", output, archive)
        for file in sorted(filter(Path.is_file, stage.folder.iterdir()), key=lambda file: file.name == VERDICT):
            file.replace(output / file.name)


def _unused_stamp(output: Path) -> str:
    """The time, or the next second that no result bears: a file's name then stands for one comparison."""
    now = time.time()
    while (stamp := time.strftime(_TIME, time.localtime(now))) and (
        any(output.glob(f"*_{stamp}.*")) or (output / _EARLIER / stamp).exists()
    ):
        now += 1
    return stamp


def _archive(output: Path, suffix: str, now: str) -> Path | None:
    """Returns the folder to which results were moved, if there were any."""
    middle = rf"{re.escape(suffix)}(_step\d+)?(_rank\d+)?" if suffix else ".*"
    ours = re.compile(rf"(debug_)?compare_result{middle}_\d{{14}}\.(csv|xlsx|json)|diff_analyze_\d+\.json")
    files = [file for file in output.iterdir() if file.name in _FIXED_NAMES or ours.fullmatch(file.name)]
    stamps = [file.stem[-14:] for file in files if "compare_result" in file.name]
    archive = output / _EARLIER / max(stamps, default=now)
    while archive.exists():
        archive = archive.with_name(archive.name + "+")
    for file in sorted(files, key=lambda file: file.name != VERDICT):
        archive.mkdir(parents=True, exist_ok=True)
        file.replace(archive / file.name)
    return archive if files else None
