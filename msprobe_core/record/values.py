"""The entries of a step's tensors, and where each one's values first appeared.

A tensor is read whenever a call takes or gives it. No counter sees every write (NumPy views, `.data`, extensions,
other threads), and checking memory against a checksum would take as long as summarising it.
"""

import threading
from collections.abc import Callable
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
        reading = self._read(tensor)
        before = None if produced else self._latest.get(id(tensor))
        if before is not None and before[0] == reading:
            return before[1]
        description, summary = reading
        entry = {**description, "origin": row}
        seen = self._latest[id(tensor)] = [reading, entry]
        if unset:
            entry[UNSET] = True
        if type(summary) is Summary or summary is None:
            _complete(seen, before)
        else:
            entry.update(NO_STATISTICS)
            self.pending.append((seen, before))
        return entry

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
