"""One step's recording: the path from a finished record to the disk, and the net under everything that may fail."""

import itertools
import logging
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from msprobe_core.dump.entries import Entry
from msprobe_core.dump.writer import StepWriter
from msprobe_core.record.calls.scope import Scope
from msprobe_core.record.collectors import Collector, Record
from msprobe_core.record.gradients.graph_hooks import Found
from msprobe_core.record.values.encoder import Encoder, OnTensor

log = logging.getLogger("msprobe")

_BATCH = 4096  # summaries fetched from an accelerator at once: a handful of waits in a large step
_LOOSE_RECORDS = 64  # calls outside any module that may wait for the next write of the journal
_LONGEST_LAG = 30.0  # seconds of records that the journal may lack while their summaries are on an accelerator


class ThreadState(threading.local):
    def __init__(self) -> None:
        self.busy = False
        """Set while the recorder works or a recorded API runs: calls made meanwhile are not recorded."""
        self.region: str | None = None
        self.backward_of = ""
        """The module of the custom autograd function whose backward is running."""
        self.calls: list[Any] = []
        """The open calls, outermost first."""


class Recording:
    def __init__(self, writer: StepWriter, collector: Collector, scope: Scope, reported: set[str]) -> None:
        self.writer = writer
        self.collector = collector
        self.scope = scope
        self.hooks = collector.context.hooks
        options = collector.context.config.options
        self.inputs = collector.wants_data and options.wants("input", "output")
        self.outputs = collector.wants_data and options.wants("output", "input")
        self.encoder = Encoder(self.hooks.tensors)
        self.thread = ThreadState()
        self.active = False
        """Whether calls and gradients are being taken: between `start` and `stop`, in the recording process."""
        self.unfinished: dict[Any, Callable[[], None]] = {}
        """How to end each record that still waits for a gradient or a communication."""
        self._values = collector.context.values
        self._summarises_only = collector.summarises_only
        self._reported = reported
        self._counts: defaultdict[str, Iterator[int]] = defaultdict(itertools.count)
        self._shield = self.hooks.shield
        self._fetched = time.monotonic()

    def count(self, label: str) -> int:
        """The number of the next record of this label."""
        return next(self._counts[label])

    def guarded(self, action: Callable[..., Any], *args: Any) -> Any:
        """Do a piece of the recorder's work, unseen. A failure costs that piece, and gives None."""
        if not self.active:
            return None
        thread = self.thread
        busy, thread.busy = thread.busy, True
        try:
            with self._shield():
                return action(*args)
        except Exception as error:
            self.lose("a record", error)
            return None
        finally:
            thread.busy = busy

    def lose(self, what: str, error: Exception) -> None:
        """Note a failure in the dump, and log each kind of failure once in a run."""
        self.writer.lose(f"{what}: {type(error).__name__}: {error}")
        kind = f"{type(error).__name__} {getattr(error, 'errno', '')}"
        if kind not in self._reported:
            self._reported.add(kind)
            log.warning(
                "msprobe: could not record %s (%s: %s). Training goes on, and the dump in %s is incomplete.",
                *(what, type(error).__name__, error, self.writer.folder),
            )
            log.debug("msprobe: the failure in full", exc_info=error)

    def taker(self, record: Record, found: Found | None, wanted: bool, produced: bool = False) -> OnTensor:
        """A function that adds each tensor to `found`, and gives its entry if that is `wanted`."""
        if wanted:
            return partial(self.take, record, found, produced)
        return lambda tensor, path: None if found is None else found.append((path, tensor))

    def take(self, record: Record, found: Found | None, produced: bool, tensor: Any, path: str) -> Entry:
        if found is not None:
            found.append((path, tensor))
        row = f"{record.name}.{path}" if path else record.name
        try:
            if self._summarises_only:
                return self._values.entry(tensor, row, produced, produced and record.allocates)
            return self.collector.tensor(record, tensor, row, produced)
        except Exception as error:
            self.lose(row, error)
            return {"type": "opaque", "value": type(tensor).__qualname__}

    def emit(self, record: Record, parent: str | None) -> None:
        if not self.collector.wants_data:
            self.writer.add_structure(record.name, parent)
        elif self.collector.keep(record):
            self.writer.add(record.name, record.body, parent)
        record.held.clear()
        if parent is None and self.writer.unwritten > _LOOSE_RECORDS:
            self.checkpoint()

    def checkpoint(self) -> None:
        """Bring the journal up to date, unless that would mean waiting for an accelerator."""
        pending = self._values.pending
        if pending and (len(pending) >= _BATCH or time.monotonic() - self._fetched > _LONGEST_LAG):
            self._values.resolve()
            self._fetched = time.monotonic()
        if not pending:
            self.writer.flush()

    def publish(self, complete: bool) -> None:
        """End what is unfinished and write the step's files."""
        self.active = True
        for finish in list(self.unfinished.values()):
            self.guarded(finish)
        self.unfinished.clear()
        self.guarded(self._values.resolve)
        self.collector.context.store.drain()
        self.guarded(self.writer.publish, complete)
        self.active = False
