"""One step's recording: the path from a finished record to the disk, and the net under everything that may fail."""

import logging
import threading
from collections import Counter
from collections.abc import Callable
from typing import Any

from msprobe_core.dump.entries import Entry
from msprobe_core.dump.writer import StepWriter
from msprobe_core.record.collectors import Collector, Record
from msprobe_core.record.encoding import Encoder, OnTensor
from msprobe_core.record.gradients import Found
from msprobe_core.record.scope import Scope

log = logging.getLogger("msprobe")

_BATCH = 4096  # summaries fetched from an accelerator at once: a handful of waits in a large step


class ThreadState(threading.local):
    def __init__(self) -> None:
        self.busy = False
        """Set while the recorder works or a recorded API runs: calls made meanwhile are not recorded."""
        self.region: str | None = None
        self.calls: list[Any] = []
        """The open calls, outermost first."""


class Recording:
    def __init__(self, writer: StepWriter, collector: Collector, scope: Scope, reported: set[str]) -> None:
        self.writer = writer
        self.collector = collector
        self.scope = scope
        self.hooks = collector.context.hooks
        self.options = collector.context.config.options
        self.encoder = Encoder(self.hooks.tensors)
        self.thread = ThreadState()
        self.active = False
        """Whether calls and gradients are being taken: between `start` and `stop`, in the recording process."""
        self.unfinished: dict[Any, Callable[[], None]] = {}
        """How to end each record that still waits for a gradient or a communication."""
        self._values = collector.context.values
        self._reported = reported
        self._counts: Counter[str] = Counter()

    def count(self, label: str) -> int:
        """The number of the next record of this label."""
        number = self._counts[label]
        self._counts[label] = number + 1
        return number

    def guarded(self, action: Callable[..., Any], *args: Any) -> Any:
        """Do a piece of the recorder's work, unseen. A failure costs that piece, and gives None."""
        if not self.active:
            return None
        thread = self.thread
        busy, thread.busy = thread.busy, True
        try:
            with self.hooks.shield():
                return action(*args)
        except Exception as error:
            self.lose("a record", error)
            return None
        finally:
            thread.busy = busy

    def lose(self, what: str, error: Exception) -> None:
        """Note a failure in the dump, and log each kind of failure once in a run."""
        self.writer.lose(f"{what!a}: {error!a}")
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

        def take(tensor: Any, path: str) -> Entry | None:
            if found is not None:
                found.append((path, tensor))
            if not wanted:
                return None
            try:
                return self.collector.tensor(record, tensor, f"{record.name}.{path}" if path else record.name, produced)
            except Exception as error:
                self.lose(f"{record.name}.{path}", error)
                return {"type": "opaque", "value": type(tensor).__qualname__}

        return take

    def emit(self, record: Record, parent: str | None) -> None:
        if not self.collector.wants_data:
            self.writer.add_structure(record.name, parent)
        elif self.collector.keep(record):
            self.writer.add(record.name, record.body, parent)
        record.held.clear()

    def checkpoint(self) -> None:
        """Bring the journal up to date, unless that would mean waiting for an accelerator."""
        if len(self._values.pending) >= _BATCH:
            self._values.resolve()
        if not self._values.pending:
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
