"""Keep the runs that share a `dump_path` apart, and destroy none of them."""

import fcntl
import logging
import os
import time
from pathlib import Path

log = logging.getLogger("msprobe")


class RunFolder:
    """One rank's claim on a `dump_path`, held until `release` or the end of the process."""

    def __init__(self, dump_path: Path, rank: int) -> None:
        self.root = dump_path
        self._rank = rank
        dump_path.mkdir(parents=True, exist_ok=True)
        self._lock = (dump_path / f".rank{rank}.lock").open("a")
        if self._is_taken():
            self.root = dump_path / "concurrent" / f"{_timestamp(time.time())}-{os.getpid()}"
            log.warning("msprobe: another process is recording into %s, so this one uses %s.", dump_path, self.root)
        else:
            self._set_aside_earlier_run()

    def folder(self, step: int) -> Path:
        return self.root / f"step{step}" / f"rank{self._rank}"

    def release(self) -> None:
        self._lock.close()

    def _is_taken(self) -> bool:
        try:
            fcntl.lockf(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            return True
        except OSError:  # a file system without locks
            pass
        return False

    def _set_aside_earlier_run(self) -> None:
        earlier = sorted(self.root.glob(f"step*/rank{self._rank}"))
        if not earlier:
            return
        # Named for the time of the first step folder, which all ranks of that run see alike.
        shelf = self.root / "earlier" / _timestamp(min(file.stat().st_mtime for file in earlier))
        while any((shelf / folder.relative_to(self.root)).exists() for folder in earlier):
            shelf = shelf.with_name(shelf.name + "+")
        for folder in earlier:
            place = shelf / folder.relative_to(self.root)
            place.parent.mkdir(parents=True, exist_ok=True)
            folder.rename(place)
        log.warning("msprobe: %s held an earlier run, which is now in %s.", self.root, shelf)


def _timestamp(seconds: float) -> str:
    return time.strftime("%Y%m%d-%H%M%S", time.localtime(seconds))
