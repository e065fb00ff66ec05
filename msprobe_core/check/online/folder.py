"""The transport through a shared folder. The job writes straight into the checker's inbox."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from msprobe_core.check.calls.serialisation import Packed
from msprobe_core.check.online.messages import Backlog, Unreachable, inbox
from msprobe_core.check.online.settings import Link

_HEARTBEAT = ".checker"
_BEAT_SECONDS = 0.2


class FolderTransport:
    def __init__(self, link: Link, rank: int) -> None:
        self.peer = str(link.folder)
        self._inbox = inbox(link.folder, rank)
        self._backlog = Backlog(link.queue_bytes)
        self._heartbeat = self._read_heartbeat()

    def deliver(self, name: str, packed: Packed) -> bool:
        """False if the checker is there, but has no room yet."""
        try:
            if self._backlog.is_full():
                time.sleep(0.02)
                # The machines' clocks may differ, so only a change counts, not the time of it.
                before, self._heartbeat = self._heartbeat, self._read_heartbeat()
                if before == self._heartbeat:
                    raise Unreachable("")
                return False
            self._inbox.mkdir(exist_ok=True)
            packed.write(self._inbox / name)
        except OSError as error:
            raise Unreachable(str(error)) from None
        self._backlog.add(self._inbox / name, packed.size)
        return True

    def close(self) -> None:
        """Nothing is held open."""

    def _read_heartbeat(self) -> bytes:
        with suppress(OSError):
            return (self._inbox / _HEARTBEAT).read_bytes()
        return b""


@contextmanager
def heartbeat(inboxes: list[Path]) -> Iterator[None]:
    """Let the jobs tell a checker that is slow from one that is gone."""
    done = threading.Event()

    def beat() -> None:
        while not done.wait(_BEAT_SECONDS):
            for folder in inboxes:
                with suppress(OSError):
                    (folder / _HEARTBEAT).write_text(str(time.time()))

    thread = threading.Thread(target=beat, name="msprobe-heartbeat", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        for folder in inboxes:
            (folder / _HEARTBEAT).unlink(missing_ok=True)
