"""Keep the runs that share a `dump_path` apart, and destroy none of them."""

import fcntl
import logging
import re
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from msprobe_core.io.locks import take_lock

log = logging.getLogger("msprobe")

# This byte of the lock file is held while a process chooses its folder. Byte r + 1 is rank r's claim.
_SETUP_LOCK = 0


class RunFiles(NamedTuple):
    """Where a tool's run lies within its folder."""

    glob: str
    pattern: str
    """Of the paths that `glob` finds, those that belong to a rank. Its one group is the rank."""
    shared: tuple[str, ...] = ()
    """The files that belong to no single rank."""

    def ranks(self, root: Path) -> dict[str, int | None]:
        """The rank of each such path, where its name tells it."""
        found = (re.fullmatch(self.pattern, str(path.relative_to(root))) for path in root.glob(self.glob))
        return {match[0]: int(match[1]) if match[1] else None for match in found if match}


_DUMP = RunFiles("[st]*/*", r"(?:step\d+|trace)/(?:rank(\d*)|proc\d+)")


class RunFolder:
    """One rank's claim on a `dump_path`, held until `release` or the end of the process."""

    def __init__(
        self, dump_path: Path, rank: int, in_this_run: Callable[[int], bool], job: int, files: RunFiles = _DUMP
    ) -> None:
        """`in_this_run` tells which other ranks may be recording too. `job` is a number that they all share."""
        self.root = dump_path
        self.rank = rank
        self._files = files
        dump_path.mkdir(parents=True, exist_ok=True)
        self._lock = (dump_path / ".lock").open("a")
        try:
            take_lock(self._lock, byte=_SETUP_LOCK)
            if take_lock(self._lock, wait=False, byte=rank + 1):
                self._archive_earlier_run(in_this_run)
            else:
                self._use_concurrent_folder(job)
            self._drop(_SETUP_LOCK)
        except OSError:
            self.release()
            raise

    def folder(self, step: int) -> Path:
        return self.root / f"step{step}" / f"rank{self.rank}"

    def release(self) -> None:
        self._lock.close()

    def _drop(self, byte: int) -> None:
        with suppress(OSError):
            fcntl.lockf(self._lock, fcntl.LOCK_UN, 1, byte)

    def _use_concurrent_folder(self, job: int) -> None:
        dump_path = self.root
        self.root = _unused(
            dump_path / "concurrent" / f"job{job}", lambda folder: self.rank in self._files.ranks(folder).values()
        )
        log.warning("msprobe: another process is recording into %s, so this one uses %s.", dump_path, self.root)

    def _archive_earlier_run(self, in_this_run: Callable[[int], bool]) -> None:
        """The first rank to find one moves all of it, so that it stays whole and none of it mixes with this run."""
        ranks = self._files.ranks(self.root)
        busy = {rank for rank in set(ranks.values()) - {self.rank} if rank is not None and self._is_recording(rank)}
        earlier = {name: rank for name, rank in ranks.items() if rank not in busy}
        if not any(rank in (self.rank, None) or not in_this_run(rank or 0) for rank in earlier.values()):
            return
        began = min((self.root / name).stat().st_mtime for name in earlier)
        archive = archive_folder(self.root, began, "*")
        shared = [name for name in self._files.shared if not busy and (self.root / name).exists()]
        for name in [*earlier, *shared]:
            (archive / name).parent.mkdir(parents=True, exist_ok=True)
            (self.root / name).rename(archive / name)
            with suppress(OSError):
                for parent in Path(name).parents[:-1]:
                    (self.root / parent).rmdir()
        log.warning("msprobe: %s held an earlier run, which is now in %s.", self.root, archive)

    def _is_recording(self, rank: int) -> bool:
        if not take_lock(self._lock, wait=False, byte=rank + 1):
            return True
        self._drop(rank + 1)
        return False


def archive_folder(dump_path: Path, began: float, pattern: str) -> Path:
    """Where to keep an earlier run that `began` at that time. Nothing there matches `pattern` yet."""
    folder = dump_path / "earlier" / time.strftime("%Y%m%d-%H%M%S", time.localtime(began))
    return _unused(folder, lambda candidate: any(candidate.glob(pattern)))


def _unused(folder: Path, is_taken: Callable[[Path], bool]) -> Path:
    """`folder`, or a numbered one beside it."""
    candidate, number = folder, 1
    while is_taken(candidate):
        number += 1
        candidate = folder.with_name(f"{folder.name}-{number}")
    return candidate
