"""The life cycle of a recording run: which steps and ranks are recorded, and when their files are written."""

import logging
import math
import os
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from msprobe_core.dump.run_folder import RunFolder
from msprobe_core.dump.staleness import clear_marks, mark_unrecorded, withdraw_mark
from msprobe_core.dump.tensors.store import TensorStore
from msprobe_core.dump.unfinished import UnfinishedMark
from msprobe_core.dump.writer import StepWriter
from msprobe_core.errors import MsprobeError
from msprobe_core.record.backend import HookManager, Observer, count_ranks, has_launcher
from msprobe_core.record.calls.module_tree import ModuleTree
from msprobe_core.record.calls.observer import CallObserver
from msprobe_core.record.calls.scope import RecordedScope
from msprobe_core.record.calls.stacks import Stacks
from msprobe_core.record.collectors import Collector, Context
from msprobe_core.record.config import Config, Selection
from msprobe_core.record.environment import describe_environment
from msprobe_core.record.guard import WarnOnce
from msprobe_core.record.isolation.golden import GoldenRun, GoldenSteps
from msprobe_core.record.isolation.isolator import Isolator, experiments_of
from msprobe_core.record.isolation.load import InputLoader
from msprobe_core.record.isolation.observers import IsolatingObserver, isolator_for
from msprobe_core.record.levels import Level
from msprobe_core.record.step import StepRecording
from msprobe_core.record.values.readings import Readings
from msprobe_core.record.values.slicing import Slicer

log = logging.getLogger("msprobe")


class Session:
    """One process's recording under one configuration. Nothing is hooked in a step that is not selected."""

    def __init__(
        self,
        config: Config,
        hooks: HookManager,
        collector_class: type[Collector],
        observe: Callable[[Observer, bool], AbstractContextManager[None]] | None = None,
    ) -> None:
        """`observe` takes the place of the hook manager's."""
        self._observe = observe or hooks.observe
        self.config = config
        self.hooks = hooks
        self.rank_id: int | None = None
        """Overrides the framework's rank."""
        self.recording: StepRecording | None = None
        """The present step's, once that step has begun."""
        self.observer: CallObserver | None = None
        self.tree = ModuleTree(hooks)
        self.golden: Callable[[int, int], GoldenRun | None] = lambda step, rank: None
        """Gives the run in which a step and rank is isolated."""
        self._isolator: Isolator | None = None
        self._loader = None if config.load is None else InputLoader(config.load, hooks)
        self._collector_class = collector_class
        self._collector: Collector | None = None
        self._scope = RecordedScope(config)
        self.slicer = Slicer(getattr(config.options, "slice", ()), getattr(config.options, "request_id", None))
        self.stacks = Stacks(hooks.library_paths())
        self._folder: RunFolder | None = None
        self._earlier_folders: dict[Path, RunFolder] = {}
        self._paused: dict[Path, StepRecording] = {}
        """The present step's recordings in the folders that `move_to` has left."""
        self._unfinished = UnfinishedMark()
        self.has_calls = False
        self._attached: ExitStack | None = None
        self._warn_once = WarnOnce()
        self._first_and_last_step: tuple[int, ...] = ()
        self._published = True
        self._pid = os.getpid()
        self._started = time.time()
        if config.isolate:
            experiments_of(hooks)
            self.golden = GoldenSteps(config.isolate).get

    @property
    def rank(self) -> int:
        return self.hooks.rank() if self.rank_id is None else self.rank_id

    @property
    def collector(self) -> Collector:
        self._collector = self._collector or self._new_collector()
        return self._collector

    @property
    def is_deleted(self) -> bool:
        """Whether the user has removed what it recorded."""
        return self._folder is not None and not self._folder.root.exists()

    def has_recorded_into(self, dump_path: Path) -> bool:
        return self._folder is not None and self.config.dump_path == dump_path

    def is_over(self, step: int) -> bool:
        """Whether nothing more will be recorded from `step` on."""
        spans = self.config.steps.spans
        is_finished = self._collector is not None and self._collector.finished
        return is_finished or (bool(spans) and all(span[-1] < step for span in spans))

    def move_to(self, dump_path: Path) -> None:
        """Record into another folder. One that was used before goes on with its run, and with its open step."""
        if dump_path == self.config.dump_path or self._attached is not None:
            return
        self.stop()
        if self._folder is not None:
            self._folder.release()  # a job may use thousands of folders, and each claim holds a file open
            self._earlier_folders[self.config.dump_path] = self._folder
        if self.recording is not None:
            self._paused[self.config.dump_path] = self.recording
        self.config = replace(self.config, dump_path=dump_path)
        self._folder, self.recording = self._earlier_folders.get(dump_path), self._paused.pop(dump_path, None)
        if self.recording is not None:
            self.recording.begin()
        elif self._folder is None:
            self.mark_older_dump()

    def mark_older_dump(self) -> None:
        """Until this run records, a dump that is in its folder is not its result."""
        if self._collector_class.observes_calls and not self.config.only_loads and not self._is_left_out():
            mark_unrecorded(self.config.dump_path, self._started)

    def selects(self, step: int) -> bool:
        if not self._collector_class.observes_calls or self.config.only_loads:
            return False
        self._first_and_last_step = (self._first_and_last_step[0] if self._first_and_last_step else step, step)
        if self._is_left_out():
            withdraw_mark(self.config.dump_path, self._started)
        finished = self._collector is not None and self._collector.finished
        wanted = step in self.config.steps and self.config.dump_enable is not False and not finished
        return wanted and self.rank in self.config.ranks

    def start(self, step: int, models: dict[str, Any], token_range: range | None) -> None:
        """Begin or resume recording `step`, if it is selected. Without `models`, they are found as they run."""
        self._record(step, models, token_range)
        if self._loader is not None:
            self._loader.start(step, self.rank, models, self.recording)

    def _record(self, step: int, models: dict[str, Any], token_range: range | None) -> None:
        if self._attached is not None or not self.selects(step):
            return
        recording = self.open(step)
        if recording is None or self.config.level == "debug":
            return
        with ExitStack() as attached:
            if self.config.level == "L2":
                attached.enter_context(self.hooks.kernel_dump(self.config, recording.writer.folder))
            else:
                self.tree = ModuleTree(self.hooks) if models else self.tree
                for path, model in models.items():
                    self.tree.add(model, path)
                observer = CallObserver if self._isolator is None else partial(IsolatingObserver, self._isolator)
                self.observer = observer(recording, self.tree, self.stacks, finds_models=not models)
                self.observer.token_range = token_range
                attached.callback(self.observer.detach)
                attached.enter_context(self._observe(self.observer, recording.level.observes_ops))
            self._attached = attached.pop_all()

    def open(self, step: int) -> StepRecording | None:
        """The step's recording, ready to take records; None if the dump cannot be written."""
        if self.recording is None:
            self._pid = os.getpid()
            try:
                self._folder = self._claim(step)
            except (OSError, ValueError) as error:  # a ValueError is a name that the file system cannot spell
                message = f"cannot write to {self.config.dump_path} ({error}). Training goes on unrecorded."
                self._warn_once("folder", message)
                return None
            clear_marks(self.config.dump_path)
            collector = self.collector
            writer = StepWriter(self._folder.folder(step), self._header(step), self.config.extra_info)
            self.recording = StepRecording(writer, collector, self._scope, self._warn_once)
            for paused in self._paused.values():  # the calls of one step are numbered through all its folders
                self.recording.counts = paused.counts
            golden = self.golden(step, self.rank)
            self._isolator = None if golden is None else isolator_for(self.recording, golden)
            self._scope.begin_step()
            collector.begin_step(step)
        self.recording.guard.active, self._published = True, False
        if self.config.level != "L2":
            self.recording.guarded(self.recording.checkpoint)
        if self.config.steps.spans and not self.is_over(step + 1):
            self._unfinished.move_to(self.recording.writer.folder, str(self.config.steps))
        else:
            self._unfinished.remove()
        return self.recording

    def stop(self, complete: bool = True) -> None:
        """Take the hooks off and write what has been recorded."""
        if self._loader is not None:
            self._loader.stop()
        attached, self._attached, self.observer = self._attached, None, None
        if attached is not None:
            attached.close()
        if self.recording is not None and not self._published and self.config.level != "L2":
            self._published = True
            self.recording.guarded(self._note_environment, self.recording.writer)
            self.recording.publish(complete)
            self.has_calls = self.has_calls or self.recording.has_calls

    def end_step(self, complete: bool = True) -> None:
        self.stop(complete)
        while self._paused:
            self._paused.popitem()[1].writer.discard()
        if self.recording is not None:
            self.recording.collector.context.values.clear()
            self.recording.writer.discard()
            clear_marks(self.config.dump_path)
            self.recording = None

    def continue_from(self, earlier: "Session") -> None:
        """Take over from a session whose configuration was edited: the steps that it wrote belong to the same run."""
        self.rank_id, self._started = earlier.rank_id, earlier._started
        if earlier.config.dump_path == self.config.dump_path:
            self._folder, earlier._folder, earlier._first_and_last_step = earlier._folder, None, ()
            self.has_calls = earlier.has_calls
        earlier.close()

    def leave_to_parent(self) -> None:
        """In a forked child, such as a data loader's worker: the open step is the parent's to write."""
        if self.recording is not None:
            self.recording.guard.active = False
            self.recording = self._folder = self._collector = None

    def close(self, complete: bool = True, expected_start: bool = False) -> None:
        """End the run, and say which options matched nothing, or why nothing was recorded."""
        if self._pid != os.getpid():
            return
        self.end_step(complete)
        if complete:
            self._unfinished.remove()
        self.release()
        for complaint in self._complaints(expected_start) + (self._loader.complaints() if self._loader else []):
            log.warning("msprobe: %s", complaint)

    def release(self) -> None:
        if self._collector is not None:
            self._collector.close()
        if self._folder is not None:
            clear_marks(self.config.dump_path)  # again, for ranks that began late and never record
            self._folder.release()
        elif self._is_left_out():
            withdraw_mark(self.config.dump_path, self._started)

    def _is_left_out(self) -> bool:
        """Whether `rank` leaves the recording to other processes."""
        if not self.config.ranks.spans:
            return False
        rank = self.rank
        return rank not in self.config.ranks and (rank > 0 or self.rank_id is not None or count_ranks(self.hooks) > 1)

    def _claim(self, step: int) -> RunFolder:
        """A step that comes again, as after going back to a checkpoint, begins another run."""
        if self._folder is not None:
            if self._folder.rank == self.rank and not self._folder.folder(step).exists():
                return self._folder
            self._folder.release()
        world_size = count_ranks(self.hooks)
        # Processes that are only told their rank, and form no group, do not know how many they are.
        is_open_ended = world_size == 1 and (self.rank_id is not None or has_launcher())
        return RunFolder(
            self.config.dump_path,
            self.rank,
            lambda rank: rank in self.config.ranks and (is_open_ended or rank < world_size),
            job=os.getppid() if world_size > 1 else os.getpid(),
        )

    def _complaints(self, expected_start: bool) -> list[str]:
        config = self.config
        if about_request := self.slicer.complaints():
            return about_request
        if self._folder is not None or self._earlier_folders:
            first, last = self._first_and_last_step or (0, math.inf)
            missed = Selection(tuple(span for span in config.steps.spans if span[0] > last or span[-1] < first))
            complaints = [f"`step` {missed} never came: the run had steps {first} to {last}."] if missed.spans else []
            if config.level not in ("L0", "L1", "mix"):
                return complaints
            if not self.has_calls:
                what = {"L0": "module of the model", "L1": "op"}.get(config.level, "module or op")
                complaints.append(f"nothing was recorded: no {what} was called between start() and stop().")
            return complaints + self._scope.complaints()
        if config.dump_enable is False or self._warn_once:
            return []
        if not self._first_and_last_step:
            needs_start = self._collector_class.observes_calls and config.level != "L2" and not config.only_loads
            never = f"nothing was recorded: {'save' if config.level == 'debug' else 'start'}() was never called."
            return [never] if expected_start and needs_start and not self._is_left_out() else []
        if self.rank in config.ranks:
            first, last = self._first_and_last_step
            return [f"nothing was recorded: `step` is {config.steps}, and the run had steps {first} to {last}."]
        ranks = count_ranks(self.hooks)
        if self.rank == 0 and not any(rank in config.ranks for rank in range(ranks)):
            return [f"nothing was recorded: `rank` is {config.ranks}, and the run had ranks 0 to {ranks - 1}."]
        return []

    def _new_collector(self) -> Collector:
        store = TensorStore(self.hooks.tensors.file_suffix, self._report_lost_file)
        values = Readings(self.hooks.tensors, hides_tokens=self.config.task != "tensor")  # whose files hold them
        context = Context(self.config, self.hooks, values, store, self.rank, self.slicer)
        try:
            return self._collector_class(context)
        except OSError as error:
            raise MsprobeError(f"The task {self.config.task!r} cannot start: {error}.") from None

    def _report_lost_file(self, name: str, error: Exception) -> None:
        if self.recording is not None:
            self.recording.report_failure(name, error)

    def _header(self, step: int) -> dict[str, Any]:
        options = self.config.options
        return {
            "task": self.config.task,
            "level": self.config.level,
            "holds": Level.of(self.collector).contents(),
            "framework": self.hooks.framework,
            "step": step,
            "rank": self.rank,
            "started": self._started,
            "steps": str(self.config.steps),
            "ranks": str(self.config.ranks),
            "filtered": not self._scope.selects_all or bool(set(options.data_mode) - {"all"}),
            "environment": describe_environment(self.hooks),
        }

    def _note_environment(self, writer: StepWriter) -> None:
        """Again as the step ends, when it is known which device it ran on."""
        writer.header["environment"] = describe_environment(self.hooks)
