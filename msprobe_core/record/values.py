"""The entries of a step's tensors, and where each one's values first appeared.

A tensor is read whenever a call takes or gives it. No counter sees every write (NumPy views, `.data`, extensions,
other threads), and checking memory against a checksum would take as long as summarising it.
"""

import threading
from collections.abc import Callable
from typing import Any

from msprobe_core.dump.entries import STATISTICS, Entry, add_summary
from msprobe_core.numerics.summary import Summary
from msprobe_core.record.backend import Tensors

UNSET = "uninitialised"
"""The key that marks an entry whose memory holds no values yet. It has no statistics."""


class _Seen:
    """What a tensor held when it was last read."""

    __slots__ = ("entry", "summary")

    def __init__(self, entry: Entry, summary: Any) -> None:
        self.entry = entry
        self.summary = summary

    def holds(self, entry: Entry, summary: Any) -> bool:
        """An id can be taken over and memory can be written unseen, so only equal content shows the same value."""
        mine = self.entry
        same = type(self.summary) is type(summary) and self.summary == summary
        return same and mine["shape"] == entry["shape"] and mine["dtype"] == entry["dtype"]


class Values:
    """It keeps no tensor alive."""

    def __init__(self, tensors: Tensors) -> None:
        self._tensors = tensors
        self._latest: dict[int, _Seen] = {}
        self._followers: list[Callable[[], None]] = []
        self._resolving = threading.Lock()
        self.pending: list[tuple[_Seen, _Seen | None]] = []
        """The tensors whose summaries are still on an accelerator, each with what had its id before."""

    def clear(self) -> None:
        self._latest.clear()

    def entry(self, tensor: Any, row: str, produced: bool, unset: bool = False) -> Entry:
        """The tensor's entry, shared with earlier rows where the values are the same: do not change it.

        `produced` says that the call at `row` made the values, even if it returned a tensor that it was given.
        `unset` says that they are whatever the memory happened to hold.
        """
        entry, summary = self._tensors.read(tensor)
        before = None if produced else self._latest.get(id(tensor))
        is_known = summary is None or type(summary) is Summary
        if is_known and before is not None and before.holds(entry, summary):
            if entry.items() <= before.entry.items():
                return before.entry
            row, unset = before.entry["origin"], UNSET in before.entry
        entry["origin"] = row
        seen = self._latest[id(tensor)] = _Seen(entry, summary)
        if unset:
            entry[UNSET] = True
        if is_known and summary is not None and not unset:
            add_summary(entry, summary, entry["dtype"])
        else:
            entry.update(dict.fromkeys(STATISTICS))
            if not is_known:
                self.pending.append((seen, before))
        return entry

    def without_values(self, tensor: Any) -> Entry:
        """The entry of a buffer that a call is about to fill."""
        return {**self._tensors.describe(tensor), **dict.fromkeys(STATISTICS), UNSET: True}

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
                summaries = self._tensors.fetch([seen.summary for seen, _ in pending]) if pending else []
                for (seen, before), summary in zip(pending, summaries):
                    _settle(seen, before, summary)
                for action in followers:
                    action()
            finally:  # another thread may have added more by now
                del self.pending[: len(pending)], self._followers[: len(followers)]


def _settle(seen: _Seen, before: _Seen | None, summary: Summary) -> None:
    entry, seen.summary = seen.entry, summary
    if before is not None and before.holds(entry, summary):
        entry.update((key, before.entry[key]) for key in ("origin", UNSET) if key in before.entry)
    if UNSET not in entry:
        add_summary(entry, summary, entry["dtype"])
