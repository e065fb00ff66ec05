"""The steps of a backend that builds its dumps, and itself says where a step begins and ends."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from msprobe_core.errors import MsprobeError
from msprobe_core.hookspecs import Backend
from msprobe_core.record.automatic.settings import RunSettings
from msprobe_core.record.automatic.stepper import WatchedProgram
from msprobe_core.record.building.builder import DumpBuilder


class ReportedSteps:
    """What `Backend.watch` is given."""

    def __init__(self, backend: Backend, settings: RunSettings, program: WatchedProgram) -> None:
        self._backend, self._settings, self._program = backend, settings, program
        self.keeps_dropout = settings.dropout
        """False under `--no-dropout`."""
        self.patches = ExitStack()
        self._waiting: dict[str, Callable[[], AbstractContextManager[Any]]] = {}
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

    def begin(self) -> DumpBuilder | None:
        """In place of `step`, for a step of several calls. It lasts until the next `begin`, or the program's end."""
        if not self._program.may_record(self):
            return None
        if self._builder is None:
            self._builder = self._begin()
        else:
            self._builder.step()
        return self._builder if self._builder.is_recording else None

    def after_import(self, library: str, patch: Callable[[], AbstractContextManager[Any]]) -> None:
        """Enter `patch()` once the program has imported one of the backend's `libraries`."""
        self._waiting[library] = patch

    def patch_imported(self) -> None:
        for library in list(self._waiting):
            if library in sys.modules and (patch := self._waiting.pop(library, None)) is not None:
                self.patches.enter_context(patch())

    def close(self, complete: bool) -> None:
        """The watch ends first, since it may have calls left to add."""
        self.patches.close()
        if self._builder is not None:
            self._builder.close(complete)

    def _begin(self) -> DumpBuilder:
        framework = self._backend.framework
        if not (self.keeps_dropout or self._backend.removes_dropout):
            raise MsprobeError(f"The {framework} backend cannot turn dropout off. Remove --no-dropout.")
        self._program.choose(self)
        return DumpBuilder(self._settings.config, framework, rank=self._program.rank_for(None))
