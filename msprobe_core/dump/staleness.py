"""Keep an older dump from passing for the result of a later run that recorded nothing, as after a crash.

A run that is to record into a folder with a dump leaves an empty file there, named for the time at which it began.
A run that records removes all such files. The user may have a folder of the same name, whose files are left alone.
"""

import re
import time
from contextlib import suppress
from pathlib import Path

_FOLDER = "unrecorded"
_MARK = re.compile(r"[0-9]{10}\.[0-9]+")


def mark_unrecorded(dump_path: Path, began: float) -> None:
    with suppress(OSError, ValueError):  # the recording will report a folder that cannot be written
        if any(dump_path.glob("step*/*")) or any(dump_path.glob("trace/rank*")):
            (dump_path / _FOLDER).mkdir(exist_ok=True)
            (dump_path / _FOLDER / repr(began)).touch()


def withdraw_mark(dump_path: Path, began: float) -> None:
    """For a rank that turns out not to be one of those that record."""
    with suppress(OSError, ValueError):
        (dump_path / _FOLDER / repr(began)).unlink()
        (dump_path / _FOLDER).rmdir()


def is_marked(dump_path: Path) -> bool:
    return bool(_marks(dump_path))


def clear_marks(dump_path: Path) -> None:
    for began in _marks(dump_path):
        withdraw_mark(dump_path, began)


def stale_reason(file: Path, started: float | None) -> str | None:
    """Why the dump in `file`, whose run `started` at that time if known, is not the latest run's; None if it is."""
    root = file.absolute().parent.parent.parent
    if root.parent.name == "concurrent":
        root = root.parent.parent
    later = [began for began in _marks(root) if began > (file.stat().st_mtime if started is None else started)]
    if not later:
        return None
    when = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(max(later)))
    files = ", ".join(str(root / _FOLDER / repr(began)) for began in later)
    return (
        f"the dump is older than the latest run into its folder, which began at {when} and recorded nothing"
        f" (record again, or delete {files} to use the older dump)"
    )


def _marks(dump_path: Path) -> list[float]:
    """The times at which the marked runs began."""
    found = []
    for file in (dump_path / _FOLDER).glob("[0-9]*"):
        with suppress(OSError):  # another rank has just removed it
            if _MARK.fullmatch(file.name) and file.is_file() and not file.stat().st_size:
                found.append(float(file.name))
    return sorted(found)
