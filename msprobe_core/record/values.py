"""Summarise each tensor once, and remember where its values first appeared."""

import weakref
from collections.abc import Hashable
from typing import Any

from msprobe_core.dump.entries import STATISTICS, Entry, add_summary
from msprobe_core.numerics.dtypes import canonical_dtype
from msprobe_core.numerics.summary import Summary
from msprobe_core.record.backend import Tensors


class Values:
    """The entries of the tensors seen in this step. It keeps no tensor alive."""

    def __init__(self, tensors: Tensors) -> None:
        self._tensors = tensors
        self._latest: dict[int, tuple[Any, Entry]] = {}
        self._stamped: dict[Hashable, tuple[weakref.ref[Any], Any]] = {}
        self.pending: list[tuple[Entry, Any]] = []
        """Entries whose summaries are still on an accelerator, with their tokens."""

    def clear(self) -> None:
        self._latest.clear()
        self._stamped.clear()

    def entry(self, tensor: Any, row: str, produced: bool) -> Entry:
        """The tensor's entry, shared with earlier rows where the values are the same: do not change it.

        `produced` says that the call at `row` made the values, even if it returned a tensor that it was given.
        """
        summary = self._summary(tensor)
        entry = self._tensors.describe(tensor)
        latest = None if produced else self._latest.get(id(tensor))
        # An id can be taken over and memory can be written unseen, so only equal content shows the same value.
        if latest is not None and _same(latest[0], summary) and entry.items() <= latest[1].items():
            return latest[1]
        entry["origin"] = row
        if isinstance(summary, Summary):
            add_summary(entry, summary, canonical_dtype(entry["dtype"]))
        else:
            entry.update(dict.fromkeys(STATISTICS))
            if summary is not None:
                self.pending.append((entry, summary))
        self._latest[id(tensor)] = (summary, entry)
        return entry

    def copy(self, entry: Entry) -> Entry:
        """A copy to add keys to. A summary that is still pending reaches the copy too."""
        copy = dict(entry)
        if "fingerprint" not in entry:
            token = next((token for waiting, token in reversed(self.pending) if waiting is entry), None)
            if token is not None:
                self.pending.append((copy, token))
        return copy

    def resolve(self) -> None:
        """Fetch the pending summaries, in one batch."""
        pending, self.pending = self.pending, []
        if pending:
            for (entry, _), summary in zip(pending, self._tensors.fetch([token for _, token in pending])):
                add_summary(entry, summary, canonical_dtype(entry["dtype"]))

    def _summary(self, tensor: Any) -> Any:
        stamp = self._tensors.stamp(tensor)
        if stamp is None:
            return self._tensors.summarise(tensor)
        key, owner = stamp
        known = self._stamped.get(key)
        if known is None or known[0]() is not owner:
            known = self._stamped[key] = (weakref.ref(owner), self._tensors.summarise(tensor))
        return known[1]


def _same(a: Any, b: Any) -> bool:
    return a is b or (isinstance(a, Summary) and isinstance(b, Summary) and a == b)
