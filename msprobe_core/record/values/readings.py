"""The entries of a step's tensors, and where each one's values first appeared.

A tensor is read again whenever the program's own code may have run since its last reading. No counter sees every write
(NumPy views, `.data`, extensions), and checking memory against a checksum would save too little.
"""

import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from msprobe_core.dump.entries import NO_STATISTICS, Entry, add_summary
from msprobe_core.dump.tensors.blocks import BlockWriter
from msprobe_core.numerics.summary import Detail, Summary
from msprobe_core.record.backend import Tensors

UNSET = "uninitialised"
"""The key that marks an entry whose memory holds no values yet. It has no statistics."""

_MOST_PENDING = 4096  # summaries fetched from an accelerator at once: a handful of waits in a large step
_MOST_PENDING_BYTES = 128 << 20  # of the accelerator's memory
_LONGEST_LAG = 30.0  # seconds of records that the journal may lack while their summaries are on an accelerator


@dataclass(slots=True)
class _Reading:
    description: Entry
    summary: Any
    """A token until it has been fetched. Its sketch is dropped once that is stored."""
    entry: Entry
    sketched: bool


class Readings:
    """It keeps no tensor alive."""

    def __init__(self, tensors: Tensors) -> None:
        self._tensors = tensors
        self._blocks: BlockWriter | None = None
        self._latest: dict[int, _Reading] = {}
        """By a tensor's id."""
        self._unchanged: dict[int, int] = {}
        """By id, the tensors whose last reading holds, and the thread that vouches for that."""
        self._followers: list[Callable[[], None]] = []
        self._resolving = threading.Lock()
        self._fetched = time.monotonic()
        self._pending_bytes = 0
        self.pending: list[tuple[_Reading, _Reading | None]] = []
        """The readings whose summaries are still on an accelerator, each with the one before it of the same id."""

    def begin_step(self, blocks: BlockWriter | None) -> None:
        """Sketches and the values of small tensors go to `blocks`. Without it, none are kept."""
        self._blocks, self._fetched = blocks, time.monotonic()

    def clear(self) -> None:
        self._latest.clear()

    def entry(
        self, tensor: Any, row: str, produced: bool, unset: bool = False, sketched: bool = False, part: Any = None
    ) -> Entry:
        """The tensor's entry, shared with earlier rows where the values are the same: do not change it.

        `produced` says that the call at `row` made the values, even if it returned a tensor that it was given.
        `unset` says that they are whatever the memory happened to hold. `sketched` asks for a row sketch.
        `part` is a slice of the tensor, which is read in its place.
        """
        key, tensor = id(tensor), tensor if part is None else part
        before = self._latest.pop(key, None)  # so that it is gone if this reading fails
        if produced:
            before = None
        sketched = sketched and self._blocks is not None
        shared = before if before is not None and before.sketched >= sketched else None
        if shared is not None and key in self._unchanged and self._unchanged.get(key) == threading.get_ident():
            self._latest[key] = shared
            return shared.entry
        if self._blocks is None:
            description, summary = self._tensors.read(tensor)
        else:
            description, summary = self._tensors.read_in_detail(tensor, Detail.ROWS if sketched else Detail.VALUES)
        if shared is not None and shared.description == description and _same_values(shared.summary, summary):
            self._latest[key] = shared
            return shared.entry
        entry = {**description, "origin": row}
        reading = self._latest[key] = _Reading(description, summary, entry, sketched)
        if unset:
            entry[UNSET] = True
        if type(summary) is Summary or summary is None:
            self._complete(reading, before)
        else:
            entry.update(NO_STATISTICS)
            self.pending.append((reading, before))
            self._pending_bytes += getattr(summary, "nbytes", 0)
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

    def resolve_if_due(self) -> None:
        """Wait for the accelerator if the pending summaries are many, large or old."""
        is_due = self.pending and (
            len(self.pending) >= _MOST_PENDING
            or self._pending_bytes >= _MOST_PENDING_BYTES
            or time.monotonic() - self._fetched > _LONGEST_LAG
        )
        if is_due and self._tensors.can_fetch():
            self.resolve()

    def resolve(self) -> None:
        """Fetch the pending summaries, in one batch."""
        with self._resolving:
            pending, followers = self.pending[:], self._followers[:]
            try:
                summaries = self._tensors.fetch([reading.summary for reading, _ in pending]) if pending else []
                for (reading, before), summary in zip(pending, summaries):
                    reading.summary = summary
                    self._complete(reading, before)
                for action in followers:
                    action()
            finally:  # another thread may have added more by now
                del self.pending[: len(pending)], self._followers[: len(followers)]
                self._pending_bytes, self._fetched = 0, time.monotonic()

    def _complete(self, reading: _Reading, before: _Reading | None) -> None:
        summary, entry = reading.summary, reading.entry
        # An id can be taken over and memory can be written unseen, so only equal content shows the same value.
        if before is not None and _same_values(before.summary, summary):
            earlier = before.entry
            if earlier["shape"] == entry["shape"] and earlier["dtype"] == entry["dtype"]:
                entry.update((key, earlier[key]) for key in ("origin", UNSET) if key in earlier)
        if summary is None or UNSET in entry:
            entry.update(NO_STATISTICS)
            return
        add_summary(entry, summary, entry["dtype"])
        if self._blocks is not None:
            if summary.values is not None:
                entry["values"] = self._blocks.add(summary.values)
            if summary.sketch is not None:
                entry["sketch"] = self._blocks.add(summary.sketch)
                reading.summary = Summary(*summary[:9])


def _same_values(a: Any, b: Any) -> bool:
    """Of two summaries, which may have been made in different detail. Nothing is known of a token."""
    if type(a) is not Summary or type(b) is not Summary:
        return a is None and b is None
    return a[:8] == b[:8] and (a.values == b.values or a.values is None or b.values is None)
