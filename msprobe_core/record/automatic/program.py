"""One process of a recorded program: find its framework, and follow it into the processes that it starts."""

import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from multiprocessing.process import BaseProcess
from multiprocessing.queues import SimpleQueue
from typing import Any

from msprobe_core.hookspecs import Backend
from msprobe_core.plugins import Plugins
from msprobe_core.record.automatic.callers import is_inside
from msprobe_core.record.automatic.reported import ReportedSteps
from msprobe_core.record.automatic.script import split_command
from msprobe_core.record.automatic.settings import RunSettings
from msprobe_core.record.automatic.stepper import Stepper
from msprobe_core.record.backend import count_ranks, has_launcher
from msprobe_core.record.isolation.isolator import experiments_of
from msprobe_core.record.patching import ImportPatch, patched
from msprobe_core.record.seeding import seed_host


class AutomaticRun:
    """Watches each framework that the program imports. The first one to run a model is the one recorded."""

    def __init__(self, settings: RunSettings, plugins: Plugins) -> None:
        self._settings, self._plugins = settings, plugins
        self._waiting = {name: backend for name, backend in plugins.backends().items() if name in settings.frameworks}
        self._steppers: list[Stepper] = []
        self._reporters: list[ReportedSteps] = []
        self._chosen: object = None
        """The stepper or the reporter that records."""
        self._undo = ExitStack()
        self._importing = 0
        self._next_rank = settings.child_rank or 0
        """For processes that form no group. They are numbered as they start, and this one as it first runs a model."""
        self._own_rank = settings.child_rank
        self._last_subprocess: subprocess.Popen[Any] | None = None
        self._pid = os.getpid()

    def __enter__(self) -> "AutomaticRun":
        if self._settings.seed is not None:
            seed_host(self._settings.seed, False)
        packages = {name for backend in self._waiting.values() for name in (backend.package, *backend.libraries)}
        self._undo.enter_context(ImportPatch(packages, self._import))
        self._undo.enter_context(patched(BaseProcess, "start", self._start_process))
        self._undo.enter_context(patched(subprocess.Popen, "__init__", self._start_subprocess))
        if self._settings.child_rank is not None:
            self._undo.enter_context(patched(SimpleQueue, "put", self._hand_over))
        self._watch_imported()
        return self

    def __exit__(self, error_type: type[BaseException] | None, error: BaseException | None, *_: object) -> None:
        if self._pid != os.getpid():
            return
        # torch.multiprocessing turns a child's exception into an exit status.
        is_exit = isinstance(error, SystemExit) and (self._settings.child_rank is None or not error.code)
        with self._undo:
            for reporter in self._reporters:
                reporter.close(complete=error is None or is_exit)
            for stepper in self._steppers:
                stepper.provisional.end(complete=error is None or is_exit)
                stepper.debugger.close(complete=error is None or is_exit)

    def may_record(self, recorder: object) -> bool:
        """A forked process, such as a data loader's worker, has the hooks of its parent and must not use them."""
        return self._chosen in (None, recorder) and self._pid == os.getpid()

    def choose(self, recorder: object) -> None:
        self._chosen = recorder
        for other in self._steppers:
            other.provisional.drop()
            if other is not recorder:
                other.end_early_observation()
        if self._own_rank is None and self._settings.model_mark.exists():
            self._own_rank = self._next_rank
        self._next_rank = max(self._next_rank, (self._own_rank or 0) + 1)
        with suppress(OSError):
            self._settings.model_mark.touch()

    def rank_for(self, stepper: Stepper | None) -> int | None:
        is_in_group = stepper is not None and count_ranks(stepper.hooks) > 1
        return None if has_launcher() or is_in_group else self._own_rank

    def _start_process(self, original: Callable[[Any], None], process: Any) -> None:
        helpers = ("multiprocessing.managers", *(name for s in self._steppers for name in s.hooks.data_packages))
        if self._pid != os.getpid() or is_inside(helpers, sys._getframe()):
            original(process)
            return
        process.run = _FollowedRun(process, self._settings_of_child(None), self._undo)
        try:
            original(process)
        finally:
            del process.run

    def _start_subprocess(
        self, original: Callable[..., None], process: Any, args: Any, *rest: Any, **options: Any
    ) -> None:
        libraries = tuple(path for stepper in self._steppers for path in stepper.hooks.library_paths())
        is_plain = self._pid == os.getpid() and not (rest or options.get("shell") or options.get("executable"))
        if is_plain and (command := split_command(args, libraries)) is not None:
            settings = self._settings_of_child(process)
            with tempfile.NamedTemporaryFile(dir=settings.scratch, prefix="settings-", delete=False) as file:
                pickle.dump(settings, file)
            args = [*command[0], "-m", __package__, file.name, *command[1]]
        original(process, args, *rest, **options)

    def _settings_of_child(self, process: "subprocess.Popen[Any] | None") -> RunSettings:
        """A subprocess that has ended before any model ran, such as one that prepares data, gives its number back."""
        has_ended = getattr(self._last_subprocess, "returncode", None) is not None
        if has_ended and not self._settings.model_mark.exists():
            self._next_rank -= 1
        self._last_subprocess = process
        self._next_rank += 1
        return replace(self._settings, child_rank=self._next_rank - 1)

    def _hand_over(self, original: Callable[..., None], /, *args: Any) -> None:
        """A pool kills its workers once it has their results, so the step is written before a result leaves."""
        is_result = sys._getframe(2).f_globals.get("__name__") == "multiprocessing.pool"
        if is_result and isinstance(self._chosen, Stepper) and self.may_record(self._chosen):
            self._chosen.debugger.stop()
        original(*args)

    def _import(self, execute: Callable[[Any], None], module: Any) -> None:
        self._importing += 1
        try:
            execute(module)
        finally:
            self._importing -= 1
        if not self._importing:  # a framework that is built on another is whole only after both
            self._watch_imported()

    def _watch_imported(self) -> None:
        for name, backend in list(self._waiting.items()):
            if backend.is_imported() and self._waiting.pop(name, None) is not None:
                if backend.watch is not None:
                    self._reporters.append(ReportedSteps(backend, self._settings, self))
                    self._undo.enter_context(self._reporters[-1].patches)
                    self._reporters[-1].patches.enter_context(backend.watch(self._reporters[-1]))
                elif backend.create is not None:
                    self._install_stepper(backend)
        for reporter in self._reporters:
            reporter.patch_imported()

    def _install_stepper(self, backend: Backend) -> None:
        stepper = Stepper(backend.framework, self._settings, self._plugins, self)
        if self._settings.seed is not None:
            experiments_of(stepper.hooks, "be seeded").seed(self._settings.seed)
        if not self._settings.dropout:
            self._undo.enter_context(experiments_of(stepper.hooks, "turn dropout off").without_dropout())
        stepper.is_early = self._chosen is None and not backend.serves_another()
        self._steppers.append(stepper)
        self._undo.enter_context(stepper.installed())


class _FollowedRun:
    """Stands in for the `run` of a process, and travels with it."""

    def __init__(self, process: Any, settings: RunSettings, parent_hooks: ExitStack | None) -> None:
        self._process, self._settings, self._parent_hooks = process, settings, parent_hooks

    def __getstate__(self) -> dict[str, Any]:
        """Only a fork has its parent's hooks."""
        return {**vars(self), "_parent_hooks": None}

    def __call__(self) -> None:
        if self._parent_hooks is not None:
            self._parent_hooks.close()
        with AutomaticRun(self._settings, Plugins()):
            type(self._process).run(self._process)
