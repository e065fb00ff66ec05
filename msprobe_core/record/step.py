"""One step's recording: read the tensors of its records, and hand finished records to the writer."""

import itertools
import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from typing import Any

from msprobe_core.dump.entries import Entry
from msprobe_core.dump.writer import StepWriter
from msprobe_core.io.free_text import describe_error
from msprobe_core.record.calls.scope import RecordedScope
from msprobe_core.record.collectors import Collector, LiveRecord
from msprobe_core.record.gradients.graph_hooks import NamedTensors
from msprobe_core.record.guard import Guard, WarnOnce
from msprobe_core.record.levels import Level
from msprobe_core.record.values.encoder import Encoder, OnTensor

_MOST_UNWRITTEN = 64  # calls outside any module that may wait for the next write of the journal


class ThreadState(threading.local):
    def __init__(self) -> None:
        self.region: str | None = None
        self.backward_of = ""
        """The module of the custom autograd function whose backward is running."""
        self.calls: list[Any] = []
        """The open calls, outermost first."""


class StepRecording:
    def __init__(self, writer: StepWriter, collector: Collector, scope: RecordedScope, warn_once: WarnOnce) -> None:
        self.writer = writer
        self.collector = collector
        self.scope = scope
        self.hooks = collector.context.hooks
        self.level = Level.of(collector)
        options = collector.context.config.options
        self.inputs = collector.wants_data and options.wants("input", "output")
        self.outputs = collector.wants_data and options.wants("output", "input")
        self.encoder = Encoder(self.hooks.tensors)
        self.thread = ThreadState()
        self.guard = Guard(self.hooks, partial(self.report_failure, "a record"))
        """Active between `start` and `stop`, in the recording process."""
        self.guarded = self.guard.run
        self.unfinished: dict[Any, Callable[[], None]] = {}
        """How to end each record that still waits for a gradient or a communication."""
        self.selected_modules: set[str] = set()
        """Under a filter, the paths of the modules with a selected call."""
        self.parameter_gradients: dict[int, Entry] = {}
        """By the id of a parameter, the entry of its latest gradient."""
        self.op_gradients: list[Entry] | None = None if self.level.reads_modules else []
        """Where parameters are not watched, the entries of the gradients that ops gave."""
        self.when_resolved = collector.context.values.when_resolved
        self._values = collector.context.values
        self._warn_once = warn_once
        self._passes: dict[Hashable, list[Any]] = {}
        """By running backward pass, the keys that it has put in `unfinished`."""
        self.has_calls = False
        """Whether a call of the kind that the level is for has begun."""
        self.counts: defaultdict[str, Iterator[int]] = defaultdict(itertools.count)
        self.begin()

    def begin(self) -> None:
        """Have the collector's readings and files go to this step's folder."""
        context = self.collector.context
        self._values.clear()
        sketches = self.collector.wants_sketches and context.config.sketches
        self._values.begin_step(self.writer.blocks if sketches else None)
        context.store.begin_step(self.writer.folder)

    def count(self, label: str) -> int:
        """The number of the next record of this label."""
        return next(self.counts[label])

    def report_failure(self, what: str, error: Exception) -> None:
        """Note a failure in the dump, and log each kind of failure once in a run."""
        cause = f"{type(error).__name__}: {error}"
        self.writer.lose(f"{what}: {describe_error(error)}")
        self._warn_once(
            f"{type(error).__name__} {getattr(error, 'errno', '')}",
            f"could not record {what} ({cause}). Training goes on, and the dump in {self.writer.folder} is incomplete.",
        )

    def reader(self, record: LiveRecord, found: NamedTensors | None, wanted: bool, produced: bool = False) -> OnTensor:
        """A function that adds each tensor to `found`, and gives its entry if that is `wanted`."""
        if wanted:
            return partial(self.read_tensor, record, found, produced)
        return lambda tensor, path: None if found is None else found.append((path, tensor))

    def read_number(self, value: Any, use: Callable[[float], None]) -> None:
        """Hand `use` a number, or the value of a one-element tensor once that needs no wait of its own."""
        if isinstance(value, self.hooks.tensors.type):
            entry = self._values.entry(value, "", produced=False)
            self._values.forget(value)
            self.when_resolved(lambda: use(float(entry["Max"])))
        else:
            use(float(value))

    def emit(self, record: LiveRecord, parent: str | None) -> None:
        if record.is_extra:
            self.writer.add_frame(record.name, record.body)
        elif not self.collector.wants_data:
            self.writer.add_structure(record.name, parent)
        elif self.collector.keep(record):
            self.writer.add(record.name, record.body, parent)
        record.held.clear()
        if parent is None and len(self.writer.unwritten) > _MOST_UNWRITTEN:
            self.checkpoint()

    def until_backward_ends(self, owner: Any, finish: Callable[[], None]) -> None:
        """Have `finish` called as the running backward pass ends, unless `owner` has left `unfinished` by then."""
        autograd = self.hooks.autograd
        assert autograd is not None
        self.unfinished[owner] = finish
        running = autograd.backward_pass()
        if running not in self._passes:
            self._passes[running] = []
            autograd.after_backward(partial(self.guarded, self._end_pass, running))
        self._passes[running].append(owner)

    def checkpoint(self) -> None:
        """Bring the journal up to date, unless that would mean waiting for an accelerator."""
        if self._values.pending:
            self._values.resolve_if_due()
        if not self._values.pending:
            self.writer.flush()

    def publish(self, complete: bool) -> None:
        """End what is unfinished and write the step's files."""
        self.guard.active = True
        for finish in list(self.unfinished.values()):
            self.guarded(finish)
        self.unfinished.clear()
        self._passes.clear()
        self.guarded(self._values.resolve)
        self.collector.context.store.drain()
        self.guarded(self.writer.blocks.flush)
        self.guarded(self.writer.publish, complete)
        self.guard.active = False

    def read_tensor(
        self, record: LiveRecord, found: NamedTensors | None, produced: bool, tensor: Any, path: str
    ) -> Entry:
        """Add a tensor of a record to `found`, if there is such a list, and give its entry."""
        if found is not None:
            found.append((path, tensor))
        row = f"{record.name}.{path}" if path else record.name
        try:
            if record.is_extra or self.collector.only_summarises:
                return self._values.entry(tensor, row, produced, produced and record.allocates, record.sketched)
            return self.collector.tensor(record, tensor, row, produced)
        except Exception as error:
            self.report_failure(row, error)
            return {"type": "opaque", "value": type(tensor).__qualname__}

    def _end_pass(self, running: Hashable) -> None:
        for finish in filter(None, map(self.unfinished.get, self._passes.pop(running, ()))):
            self.guarded(finish)
