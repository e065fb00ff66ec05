"""Files that grow by whole steps, so that a full disk or a killed job leaves the earlier ones readable."""

import os
import re
import time
from pathlib import Path


def append(path: Path, data: bytes, opening: bytes = b"", joint: bytes = b"", ending: bytes = b"") -> None:
    """Add `data` in one write, or leave the file as it was.

    A new file begins with `opening`; otherwise `joint` comes first. `ending` stays at the end of the file.
    """
    try:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    except FileNotFoundError:
        path.parent.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    try:
        size = os.fstat(descriptor).st_size
        start = max(size - len(ending), 0)
        rest, position = memoryview((joint if size else opening) + data + ending), start
        try:
            while rest:
                written = os.pwrite(descriptor, rest, position)
                rest, position = rest[written:], position + written
        except BaseException:
            if size:
                os.ftruncate(descriptor, size)
                os.pwrite(descriptor, ending, start)
            else:
                path.unlink()
            raise
    finally:
        os.close(descriptor)


def set_aside(path: Path) -> None:
    """Keep an earlier run's file under the time of its last change."""
    if path.exists():
        changed = time.strftime("%Y%m%d-%H%M%S", time.localtime(path.stat().st_mtime))
        place = path.with_name(f"{path.name}.{changed}")
        while place.exists():
            place = place.with_name(f"{place.name}+")
        path.rename(place)


def file_stem(name: str) -> str:
    """A parameter's name as part of a file's. `urllib.parse.unquote` undoes it."""
    return re.sub(r"[%/\\\x00-\x1f]", lambda match: f"%{ord(match[0]):02X}", name)
