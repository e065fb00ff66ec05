"""Locks between processes. On a file system without locks, every process gets the lock."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any


def take_lock(file: IO[Any], wait: bool = True, byte: int | None = None) -> bool:
    """Lock a whole file, or one byte of it, until it is closed. False if another process has the lock."""
    try:
        fcntl.lockf(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB), byte is not None, byte or 0)
    except OSError as error:
        return not isinstance(error, BlockingIOError | PermissionError)
    return True


@contextmanager
def locked_folder(folder: Path) -> Iterator[None]:
    """Keep other processes and threads out of the block. It leaves no file in the folder."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        with suppress(OSError):  # closing would not release it while a forked child has the descriptor
            fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)
