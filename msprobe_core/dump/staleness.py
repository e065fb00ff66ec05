"""Keep an older dump from passing for the result of a later run that recorded nothing, as after a crash.

A run that is to record into a folder with a dump leaves an empty file there, named for the time at which it began.
A run that records removes all such files.
"""

import shutil
import time
from contextlib import suppress
from pathlib import Path

_FOLDER = "unrecorded"


def mark_unrecorded(dump_path: Path, began: float) -> None:
    with suppress(OSError, ValueError):  # the recording will report a folder that cannot be written
        if any(dump_path.glob("step*/*")):
            (dump_path / _FOLDER).mkdir(exist_ok=True)
            (dump_path / _FOLDER / repr(began)).touch()


def withdraw_mark(dump_path: Path, began: float) -> None:
    """For a rank that turns out not to be one of those that record."""
    with suppress(OSError, ValueError):
        (dump_path / _FOLDER / repr(began)).unlink()
        (dump_path / _FOLDER).rmdir()


def is_marked(dump_path: Path) -> bool:
    return (dump_path / _FOLDER).exists()


def clear_marks(dump_path: Path) -> None:
    shutil.rmtree(dump_path / _FOLDER, ignore_errors=True)


def stale_reason(file: Path, started: float | None) -> str | None:
    """Why the dump in `file`, whose run `started` at that time if known, is not the latest run's; None if it is."""
    root = file.absolute().parent.parent.parent
    marks = (root.parent.parent if root.parent.name == "concurrent" else root) / _FOLDER
    with suppress(OSError, ValueError, OverflowError):
        latest = max(float(mark.name) for mark in marks.glob("[0-9]*"))
        if latest > (file.stat().st_mtime if started is None else started):
            when = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(latest))
            return (
                f"the dump is older than the latest run into its folder, which began at {when} and recorded nothing"
                f" (record again, or delete {marks} to use the older dump)"
            )
    return None
