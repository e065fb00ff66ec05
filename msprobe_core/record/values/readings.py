"""The entries of a step's tensors, and where each one's values first appeared.

A tensor is read again whenever the program's own code may have run since its last reading. No counter sees every write
(NumPy views, `.data`, extensions), and checking memory against a checksum would save too little.
"""

import threading
from collections.abc import Callable, Iterable
from typing import Any

from msprobe_core.dump.entries import NO_STATISTICS, Entry, add_summary
from msprobe_core.numerics.summary import Summary
from msprobe_core.record.backend import Tensors

UNSET = "uninitialised"
"""The key that marks an entry whose memory holds no values yet. It has no statistics."""


class Values:
    """It keeps no tensor alive."""

    def __init__(self, tensors: Tensors) -> None:
        self._tensors = tensors
        self._read = tensors.read
        self._latest: dict[int, list[Any]] = {}
        """By a tensor's id, its last reading and the entry made of that."""
        self._unchanged: dict[int, int] = {}
        """By id, the tensors whose last reading holds, and the thread that vouches for that."""
        self._followers: list[Callable[[], None]] = []
        self._resolving = threading.Lock()
        self.pending: list[tuple[list[Any], list[Any] | None]] = []
        """The readings whose summaries are still on an accelerator, each with the one before it of the same id."""

    def clear(self) -> None:
        self._latest.clear()

    def entry(self, tensor: Any, row: str, produced: bool, unset: bool = False) -> Entry:
        """The tensor's entry, shared with earlier rows where the values are the same: do not change it.

        `produced` says that the call at `row` made the values, even if it returned a tensor that it was given.
        `unset` says that they are whatever the memory happened to hold.
        """
        key = id(tensor)
        before = self._latest.pop(key, None)  # so that it is gone if this reading fails
        if produced:
            before = None
        if before is not None and key in self._unchanged and self._unchanged.get(key) == threading.get_ident():
            reading = before[0]
        else:
            reading = self._read(tensor)
        if before is not None and before[0] == reading:
            self._latest[key] = before
            return before[1]
        description, summary = reading
        entry = {**description, "origin": row}
        seen = self._latest[key] = [reading, entry]
        if unset:
            entry[UNSET] = True
        if type(summary) is Summary or summary is None:
            _complete(seen, before)
        else:
            entry.update(NO_STATISTICS)
            self.pending.append((seen, before))
        return entry

    def forget(self, tensor: Any) -> None:
        """After a reading that has no row, so that no later entry takes it for its origin."""
        self._latest.pop(id(tensor), None)

    def without_rereading(self, tensors: Iterable[Any], action: Callable[..., Any], *args: Any) -> Any:
        """Run `action`, which may use the last readings of `tensors`: nothing can have written to them since."""
        self._unchanged = dict.fromkeys(map(id, tensors), threading.get_ident())
        try:
            return action(*args)
        finally:
            self._unchanged = {}

    def without_values(self, tensor: Any) -> Entry:
        """The entry of a buffer that a call is about to fill."""
        return {**self._tensors.describe(tensor), **NO_STATISTICS, UNSET: True}

    def copy(self, entry: Entry) -> Entry:
        """A copy to add keys to. A summary that is still pending reaches the copy too."""
        copy = dict(entry)
        if self.pending:
            self.when_resolved(lambda: copy.update(entry))
        return copy

    def when_resolved(self, action: Callable[[], None]) -> None:
        """Run `action` once every entry made so far has its summary and its origin."""
        if self.pending:
            self._followers.append(action)
        else:
            action()

    def resolve(self) -> None:
        """Fetch the pending summaries, in one batch."""
        with self._resolving:
            pending, followers = self.pending[:], self._followers[:]
            try:
                summaries = self._tensors.fetch([seen[0][1] for seen, _ in pending]) if pending else []
                for (seen, before), summary in zip(pending, summaries):
                    seen[0] = (seen[0][0], summary)
                    _complete(seen, before)
                for action in followers:
                    action()
            finally:  # another thread may have added more by now
                del self.pending[: len(pending)], self._followers[: len(followers)]


def _complete(seen: list[Any], before: list[Any] | None) -> None:
    (_, summary), entry = seen
    # An id can be taken over and memory can be written unseen, so only equal content shows the same value.
    if before is not None and before[0][1] == summary:
        earlier = before[1]
        if earlier["shape"] == entry["shape"] and earlier["dtype"] == entry["dtype"]:
            entry.update((key, earlier[key]) for key in ("origin", UNSET) if key in earlier)
    if summary is None or UNSET in entry:
        entry.update(NO_STATISTICS)
    else:
        add_summary(entry, summary, entry["dtype"])
