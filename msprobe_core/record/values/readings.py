"""The entries of a step's tensors, and where each one's values first appeared.

A tensor is read again whenever the program's own code may have run since its last reading. No counter sees every write
(NumPy views, `.data`, extensions), and checking memory against a checksum would save too little.
"""

import math
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from threading import Lock, get_ident
from typing import Any

from msgspec import Struct

from msprobe_core.dump.entries import NO_STATISTICS, Entry, add_summary, exact_type
from msprobe_core.dump.tensors.blocks import BlockWriter
from msprobe_core.numerics.summary import Detail, Summary
from msprobe_core.record.backend import Tensors
from msprobe_core.record.values.token_guard import TokenGuard, blocks_of
from msprobe_core.record.values.vocabulary import VocabularySizes

UNSET = "uninitialised"
"""The key that marks an entry whose memory holds no values yet. It has no statistics."""

Reader = Callable[[Any, Detail], tuple[Entry, Any]]

_CONTENT = Summary._fields.index("masked")  # the fields before it tell one content from another
_COSTLY_SKETCH = 1 << 16  # elements; a sketch of fewer costs less than a second call of the backend would
_MOST_PENDING = 4096  # summaries fetched from an accelerator at once: a handful of waits in a large step
_MOST_PENDING_BYTES = 128 << 20  # of the accelerator's memory
_LONGEST_LAG = 30.0  # seconds of records that the journal may lack while their summaries are on an accelerator


class _Reading(Struct, gc=False):
    description: Entry
    content: Any
    """The statistics and the fingerprint of its summary; None without one, and a `_Pending` on an accelerator."""
    elements: bytes | None
    """The values of a small tensor."""
    entry: Entry
    detail: Detail
    has_costly_sketch: bool = False

    def holds(self, content: Any, elements: bytes | None) -> bool:
        """An id can be taken over and memory can be written unseen, so only equal content shows the same values."""
        earlier, its_elements = self.content, self.elements
        if type(earlier) is _Pending and (fetched := earlier.fetched) is not None:
            earlier, its_elements = fetched[:_CONTENT], fetched.values
        return earlier == content and (elements == its_elements or elements is None or its_elements is None)


@dataclass(slots=True, eq=False)
class _Pending:
    """A reading whose summary is on an accelerator."""

    token: Any
    entry: Entry
    before: _Reading | None
    """The one before it of the same id."""
    fetched: Summary | None = None


class Readings:
    """It keeps no tensor alive."""

    def __init__(self, tensors: Tensors, hides_tokens: bool = True) -> None:
        self._tensors = tensors
        self._guard = TokenGuard() if hides_tokens else None
        self.vocabulary = VocabularySizes() if self._guard is None else self._guard.vocabulary
        self._latest: dict[int, _Reading] = {}
        """By a tensor's id."""
        self._unchanged: dict[int, int] = {}
        """By id, the tensors whose last reading holds, and the thread that vouches for that."""
        self._followers: list[Callable[[], None]] = []
        self._resolving = Lock()
        self._pending_bytes = 0
        self.pending: list[_Pending] = []
        self.begin_step(None)

    def begin_step(self, blocks: BlockWriter | None) -> None:
        """Sketches and the values of small tensors go to `blocks`. Without it, none are kept."""
        self._blocks, self._fetched = blocks, time.monotonic()
        self._details = (Detail.NONE, Detail.NONE) if blocks is None else (Detail.VALUES, Detail.ROWS)
        """Without a sketch and with one."""
        self._read: Reader = self._read_briefly if blocks is None else self._tensors.read_in_detail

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
        key, detail = id(tensor), self._details[sketched]
        before = self._latest.pop(key, None)  # so that it is gone if this reading fails
        if part is None:
            part = tensor
        if produced or before is None:
            description, summary = self._read(part, detail)
            reading = self._note(description, summary, detail, None, row, unset)
        elif key in self._unchanged and before.detail >= detail and self._unchanged.get(key) == get_ident():
            reading = before
        else:
            reading = self._read_again(part, detail, before, row, unset)
        self._latest[key] = reading
        return reading.entry

    def entry_aside(self, tensor: Any, row: str, sketched: bool) -> Entry:
        """An entry that no later one takes for its origin. Unless it is `sketched`, it holds only the summary."""
        detail = self._details[True] if sketched else Detail.NONE
        if (before := self._latest.get(id(tensor))) is not None:
            return self._read_again(tensor, detail, before, row, unset=False).entry
        return self._note(*self._read(tensor, detail), detail, None, row, unset=False).entry

    def forget(self, tensor: Any) -> None:
        """After a reading that has no row, so that no later entry takes it for its origin."""
        self._latest.pop(id(tensor), None)

    def without_rereading(self, tensors: Iterable[Any], action: Callable[..., Any], *args: Any) -> Any:
        """Run `action`, which may use the last readings of `tensors`: nothing can have written to them since."""
        thread = get_ident()
        for tensor in tensors:
            self._unchanged[id(tensor)] = thread
        try:
            return action(*args)
        finally:
            self._unchanged.clear()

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
        is_due = (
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
                summaries = self._tensors.fetch([reading.token for reading in pending]) if pending else []
                for reading, summary in zip(pending, summaries):
                    before, reading.before, reading.token = reading.before, None, None
                    reading.fetched = summary._replace(sketch=None)
                    is_same = before is not None and before.holds(summary[:_CONTENT], summary.values)
                    self._complete(reading.entry, summary, before if is_same else None)
                for action in followers:
                    action()
            finally:  # another thread may have added more by now
                del self.pending[: len(pending)], self._followers[: len(followers)]
                self._pending_bytes, self._fetched = 0, time.monotonic()

    def _read_briefly(self, tensor: Any, _: Detail) -> tuple[Entry, Any]:
        """Integers are read with their values even so, for their tally."""
        description, summary = self._tensors.read(tensor)
        if summary is not None and exact_type(description["dtype"]) is int:
            return self._tensors.read_in_detail(tensor, Detail.VALUES)
        return description, summary

    def _read_again(self, tensor: Any, detail: Detail, before: _Reading, row: str, unset: bool) -> _Reading:
        """Most tensors are as they were. A large one's sketch is made again only if its summary has changed."""
        skips_sketch = before.has_costly_sketch and detail == before.detail
        description, summary = self._read(tensor, Detail.VALUES if skips_sketch else detail)
        if before.detail >= detail and before.description == description:
            if type(summary) is Summary and before.holds(summary[:_CONTENT], summary.values):
                return before
            if summary is None and before.holds(None, None):
                return before
        if skips_sketch:
            description, summary = self._read(tensor, detail)
        return self._note(description, summary, detail, before, row, unset)

    def _note(
        self, description: Entry, summary: Any, detail: Detail, before: _Reading | None, row: str, unset: bool
    ) -> _Reading:
        entry = description.copy()
        entry["origin"] = row
        if unset:
            entry[UNSET] = True
        content = elements = None
        has_costly_sketch = False
        if type(summary) is Summary:
            content, elements = summary[:_CONTENT], summary.values
            has_costly_sketch = summary.sketch is not None and math.prod(entry["shape"]) > _COSTLY_SKETCH
        elif summary is not None:
            entry.update(NO_STATISTICS)
            self.pending.append(pending := _Pending(summary, entry, before))
            self._pending_bytes += getattr(summary, "nbytes", 0)
            return _Reading(description, pending, None, entry, detail)
        self._complete(entry, summary, before if before is not None and before.holds(content, elements) else None)
        if "numbers" in entry:  # to be judged again: a later argument's name may show that they are positions
            detail = Detail.NONE
        return _Reading(description, content, elements, entry, detail, has_costly_sketch)

    def _complete(self, entry: Entry, summary: Summary | None, same: _Reading | None) -> None:
        """`same` is the reading before it, if that had the same values."""
        row, dtype = entry["origin"], entry["dtype"]
        if same is not None and same.entry["shape"] == entry["shape"] and same.entry["dtype"] == dtype:
            entry["origin"] = same.entry["origin"]
            if UNSET in same.entry:
                entry[UNSET] = True
        if summary is None or UNSET in entry:
            entry.update(NO_STATISTICS)
            return
        add_summary(entry, summary, dtype)
        if self._guard is not None and self._guard.watches(entry, summary):
            blocks = self._guard.conceal(entry, summary, row).items()
        elif summary.sketch is None and summary.values is None:
            return
        else:
            blocks = blocks_of(summary).items()
        for key, block in blocks:
            if block is not None and self._blocks is not None:
                entry[key] = self._blocks.add(block)
