"""The life cycle of a run that is traced."""

import os
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from msprobe_core.dump.staleness import clear_marks
from msprobe_core.dump.trace import TraceHeader, TraceWriter, trace_file
from msprobe_core.record.calls.module_tree import ModuleTree
from msprobe_core.record.collectors import Collector
from msprobe_core.record.environment import describe_environment
from msprobe_core.record.session import Session
from msprobe_core.record.tracing.tracer import Arithmetic, Tracer


class Trace(Collector):
    """It keeps no calls: `TraceSession` does its work."""


class TraceSession(Session):
    """A step is appended to the rank's file as it ends. One that an exception cuts short is left out."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._tracer: Tracer | None = None
        self._step = 0
        self._writer: TraceWriter | None = None
        self._arithmetic = Arithmetic()
        self._environment: dict[str, Any] = {}
        self._has_optimizer = self._cannot_write = False

    def _record(self, step: int, models: dict[str, Any], token_range: range | None) -> None:
        if self._attached is not None or self._cannot_write or not self.selects(step):
            return
        if self._tracer is None:
            self._step, self._pid = step, os.getpid()
            self._tracer = Tracer(self.hooks, self._arithmetic, self._report_failure)
        self.tree = ModuleTree(self.hooks) if models else self.tree
        for path, model in models.items():
            self.tree.add(model, path)
        self._tracer.tree, self._tracer.finds_models = self.tree, not models
        with ExitStack() as attached:
            attached.enter_context(self._observe(self._tracer, not self.has_calls))  # ops only in the first step
            attached.enter_context(self.hooks.losses_reported_to(self._tracer.note_loss))
            self._attached = attached.pop_all()

    def end_step(self, complete: bool = True) -> None:
        self.stop()
        tracer, self._tracer = self._tracer, None
        if tracer is not None and complete:
            tracer.guard.run(self._write, tracer)

    def leave_to_parent(self) -> None:
        if self._tracer is not None:
            self._tracer.guard.active = False
        self._tracer = self._writer = self._folder = None

    def close(self, complete: bool = True, expected_start: bool = False) -> None:
        if self._pid == os.getpid():
            self.end_step(complete)
            writer, self._writer = self._writer, None
            if writer is not None and complete and not self._cannot_write and not self.is_deleted:
                writer.end()
        super().close(complete, expected_start)

    def _write(self, tracer: Tracer) -> None:
        self._has_optimizer |= tracer.has_stepped or tracer.readings.is_scaled
        if not self._has_optimizer:
            tracer.read_model_weights()
        weights, states, step = tracer.readings.finish()
        for dtype in {weight.dtype for weight in weights}:
            self._arithmetic.note_dtype(dtype)
        self._environment = self._environment or describe_environment(self.hooks)
        header = TraceHeader(
            framework=self.hooks.framework,
            script=Path(sys.argv[0]).name,
            started=self._started,
            environment=self._environment,
            roundoff=self._arithmetic.roundoff,
            continuity=self._arithmetic.continuity,
            weights=weights,
            states=states,
        )
        try:
            if self._writer is None or self._folder is None:
                self._folder = self._folder or self._claim(self._step)
                self._writer = TraceWriter(trace_file(self._folder.root, self.rank))
                clear_marks(self.config.dump_path)
            self._writer.add(header, self._step, step)
        except OSError as error:  # a later record must not follow one that was cut short
            self._cannot_write = True
            self._warn_once("folder", f"cannot write to {self.config.dump_path} ({error}). Training goes on untraced.")
        self.has_calls = True

    def _report_failure(self, error: Exception) -> None:
        self._warn_once("trace", f"some of step {self._step} could not be traced ({type(error).__name__}: {error}).")
