"""The job's queue of messages, bounded in bytes and sent from a thread of its own."""

import logging
import threading
import time
from collections import Counter, deque
from typing import Protocol

from msprobe_core.check.calls.serialisation import Packed
from msprobe_core.check.online.messages import Refused, Unreachable

log = logging.getLogger("msprobe")

_QUIET_SECONDS = 5  # a checker that is starting or restarting is not worth a line


class Transport(Protocol):
    peer: str

    def deliver(self, name: str, packed: Packed) -> bool:
        """Hand over a message; False means try again. Raises Unreachable or Refused."""

    def close(self) -> None: ...


class Outbox:
    """A message leaves it only once the checker has it, so one may arrive twice, and none is lost unnoticed."""

    def __init__(self, transport: Transport, run: str, limit: int, timeout: float) -> None:
        self.abandoned = False
        """Set once the checker has been away for `timeout` seconds."""
        self._transport, self._run, self._limit, self._timeout = transport, run, limit, timeout
        self._queue: deque[Packed] = deque()
        self._bytes = self._sent = 0
        self._closed = False
        self._refusals: Counter[str] = Counter()
        self._changed = threading.Condition()
        self._thread = threading.Thread(target=self._work, name="msprobe-sender", daemon=True)
        self._thread.start()

    def put(self, packed: Packed) -> None:
        """Returns once the queue is within its limit again: a slow checker slows the job."""
        with self._changed:
            if not self.abandoned:
                self._queue.append(packed)
                self._bytes += packed.size
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._bytes <= self._limit)

    def close(self) -> None:
        """Wait until all is delivered or given up."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        self._thread.join()
        self._transport.close()
        if self._refusals:
            log.warning("msprobe: in all, the checker refused %d messages.", self._refusals.total())

    def _work(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._queue or self._closed)
                if not self._queue:
                    return
            try:
                self._deliver(self._queue[0])
            except Exception as error:  # whatever it is, the job must not wait for ever
                log.warning(
                    "msprobe: the checker at %s %s. Training goes on, but %d queued messages and all later calls"
                    " are not checked.",
                    self._transport.peer,
                    error if isinstance(error, Unreachable) else f"failed ({error!r})",
                    len(self._queue),
                )
                self.abandoned = True
            with self._changed:
                for _ in range(len(self._queue) if self.abandoned else 1):
                    self._bytes -= self._queue.popleft().size
                self._changed.notify_all()

    def _deliver(self, packed: Packed) -> None:
        self._sent += 1
        away_since, announced = None, False
        while True:
            try:
                if self._transport.deliver(f"{self._run}-{self._sent:012}.call", packed):
                    return
                away_since = None
            except Refused as reason:
                kind = str(reason).partition(":")[0]
                self._refusals[kind] += 1
                if self._refusals[kind] == 1:
                    log.warning("msprobe: the checker refused a call, which stays unchecked: %s.", reason)
                return
            except Unreachable as reason:
                away_since = away_since or time.monotonic()
                waited, detail = time.monotonic() - away_since, f" ({reason})" if str(reason) else ""
                if waited >= self._timeout:
                    raise Unreachable(f"has been away for {self._timeout:g} s{detail}") from None
                if waited >= _QUIET_SECONDS and not announced:
                    announced = True
                    log.warning(
                        "msprobe: waiting up to %g s for the checker at %s%s.",
                        self._timeout,
                        self._transport.peer,
                        detail,
                    )
