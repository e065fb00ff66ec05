"""Record a program that may turn out to have no weights. That is known only at its end.

Its calls go to a temporary folder as one step. They are dropped once a model runs, and else become the dump.
"""

import os
import shutil
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from msprobe_core.dump.run_folder import RunFolder
from msprobe_core.dump.staleness import clear_marks
from msprobe_core.record.backend import HookManager, Observer, has_launcher
from msprobe_core.record.collectors import Collector
from msprobe_core.record.config import Config
from msprobe_core.record.session import Session

_TASKS = ("statistics", "tensor", "structure")  # the others report on a call at once, which could not be taken back
_MOST_CALLS = 20_000  # bounds what the preparation of a data set costs a program that does have a model


class ProvisionalStep:
    def __init__(
        self,
        config: Config,
        hooks: HookManager,
        collector: type[Collector],
        observe: Callable[[Observer, bool], AbstractContextManager[None]],
        folder: Path,
    ) -> None:
        self._new_session = partial(Session, replace(config, dump_path=folder), hooks, collector, observe)
        self._is_wanted = config.task in _TASKS and config.level in ("L0", "L1", "mix")
        self._is_wanted &= 0 in config.steps and not (config.isolate or config.load)
        self._folder = folder
        self._session: Session | None = None
        self._calls = 0

    def add(self, rank: int | None, module: Any = None) -> None:
        """An op is about to run, or a `module` without weights."""
        if not self._is_wanted:
            return
        if self._session is None:
            self._session = self._new_session()
            self._session.rank_id = rank
            self._session.start(0, {}, None)
        if module is not None:
            self._session.tree.add_model(module)
        self._calls += 1
        if self._calls == _MOST_CALLS and self._session.recording is not None:
            self._session.recording.writer.lose(f"all after the first {_MOST_CALLS:,} calls outside any model")
            self._session.stop()

    def end(self, complete: bool) -> None:
        session, self._session, self._calls = self._session, None, 0
        if session is not None:
            session.end_step(complete)
            session.release()
            if not session.has_calls:
                shutil.rmtree(self._folder, ignore_errors=True)

    def drop(self) -> None:
        if self._session is not None:
            self.end(complete=False)
            shutil.rmtree(self._folder, ignore_errors=True)


def keep(folders: list[Path], config: Config) -> bool:
    """Move the provisional steps in these folders into the dump. False if there are none."""
    steps = {int(step.name.removeprefix("rank")): step for folder in folders for step in folder.glob("step0/rank*")}
    for rank, step in steps.items():
        claim = RunFolder(config.dump_path, rank, lambda other: has_launcher() or other in steps, os.getpid())
        claim.folder(0).parent.mkdir(parents=True, exist_ok=True)
        shutil.move(step, claim.folder(0))
        claim.release()
        clear_marks(config.dump_path)
    return bool(steps)
