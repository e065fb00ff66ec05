"""Locks between processes. On a file system without locks, every process gets the lock."""

import fcntl
from typing import IO, Any


def take_lock(file: IO[Any], wait: bool = True, byte: int | None = None) -> bool:
    """Lock a whole file, or one byte of it, until it is closed. False if another process has the lock."""
    try:
        fcntl.lockf(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB), byte is not None, byte or 0)
    except OSError as error:
        return not isinstance(error, BlockingIOError | PermissionError)
    return True
