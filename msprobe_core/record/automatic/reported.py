"""The steps of a backend that builds its dumps, and itself says where a step begins and ends."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from msprobe_core.errors import MsprobeError
from msprobe_core.record.automatic.settings import RunSettings
from msprobe_core.record.automatic.stepper import WatchedProgram
from msprobe_core.record.building.builder import DumpBuilder


class ReportedSteps:
    """What `Backend.watch` is given."""

    def __init__(self, framework: str, settings: RunSettings, program: WatchedProgram) -> None:
        self._framework, self._settings, self._program = framework, settings, program
        self._builder: DumpBuilder | None = None
        self._lock = threading.RLock()
        self._is_open = False

    @contextmanager
    def step(self) -> Iterator[DumpBuilder | None]:
        """Entered for each step. Gives None if it is not to be recorded, as for a step within a step.

        The steps of several threads take turns.
        """
        if not self._program.may_record(self):
            yield None
            return
        with self._lock:
            if self._is_open:
                yield None
                return
            builder = self._builder = self._builder or self._begin()
            self._is_open, complete = True, False
            try:
                yield builder if builder.is_recording else None
                complete = True
            finally:
                self._is_open = False
                builder.step(complete)

    def close(self, complete: bool) -> None:
        if self._builder is not None:
            self._builder.close(complete)

    def _begin(self) -> DumpBuilder:
        if not self._settings.dropout:
            raise MsprobeError(f"The {self._framework} backend cannot turn dropout off. Remove --no-dropout.")
        self._program.choose(self)
        return DumpBuilder(self._settings.config, self._framework, rank=self._program.rank_for(None))
