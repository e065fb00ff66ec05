"""`PrecisionDebugger`, the object that users hold. A backend derives from it and names its framework."""

from __future__ import annotations

import atexit
import logging
import os
import sys
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import MethodType
from typing import Any, ClassVar

from msprobe_core.dump.entries import encodable
from msprobe_core.errors import MsprobeError
from msprobe_core.plugins import Plugins
from msprobe_core.record.backend import HookManager, Observer
from msprobe_core.record.calls.custom_apis import CustomApis
from msprobe_core.record.calls.module_tree import as_models
from msprobe_core.record.calls.observer import CallObserver
from msprobe_core.record.calls.saved_variables import save_variable
from msprobe_core.record.collectors import Collector
from msprobe_core.record.config import Config, load_config
from msprobe_core.record.service import Service, Settings, folder_of
from msprobe_core.record.session import Session
from msprobe_core.record.tracing.trace_session import Trace, TraceSession

log = logging.getLogger("msprobe")


class on_latest:
    """A method that, called on the class, acts on its latest instance, as mindstudio-probe's scripts expect."""

    def __init__(self, method: Callable[..., Any]) -> None:
        self._method = method

    def __get__(self, instance: Debugger | None, owner: type[Debugger]) -> Callable[..., Any]:
        if instance is not None:
            return MethodType(self._method, instance)
        return lambda *args, **kwargs: self._method(owner.latest(), *args, **kwargs)


class Debugger:
    """Records the steps of a run. The arguments override the configuration file, which is JSON or YAML.

    >>> debugger = PrecisionDebugger(dump_path="golden", level="mix")
    >>> debugger.start(model)
    >>> model(batch).backward()
    >>> debugger.stop()
    >>> debugger.step()

    `with PrecisionDebugger(..., model=model):` does the same for the step in its block, and can be entered again.
    A debugger that is made with the settings of the one before continues its run, unless that was closed.
    """

    framework: ClassVar[str]
    _latest: ClassVar[Debugger | None] = None
    _is_started_by_user: ClassVar[bool] = True
    _config: Config
    _session: Session
    _collector_class: type[Collector]
    __slots__ = ("__dict__", "__weakref__", "_models")  # the debuggers of one run share their `__dict__`

    def __init__(
        self,
        config_path: str | os.PathLike[str] | None = None,
        task: str | None = None,
        dump_path: str | os.PathLike[str] | None = None,
        level: str | None = None,
        step: Any = None,
        *older_step: Any,
        model: Any = None,
        rank: Any = None,
        isolate: str | os.PathLike[str] | None = None,
        plugins: Plugins | None = None,
    ) -> None:
        self._plugins = plugins or Plugins()
        self.hooks: HookManager = self._plugins.hook_manager(self.framework)
        if older_step or self._is_model(step):  # releases 1 and 8 of mindstudio-probe have `model` before `step`
            model, step = step, next(iter(older_step), None)
        self._models = {} if model is None else as_models(self.hooks, model)
        self._config_path = None if config_path is None else Path(config_path).absolute()
        self._overrides = {"task": task, "dump_path": dump_path, "level": level, "step": step, "rank": rank}
        self._overrides["isolate"] = isolate
        self._load()
        earlier, type(self)._latest = type(self).__dict__.get("_latest"), self
        if earlier is not None and self._continues(earlier) and plugins in (None, earlier._plugins):
            self.__dict__, self._models = earlier.__dict__, self._models or earlier._models
            return
        self._custom_apis = CustomApis(self._api_observer)
        self.current_step = 0
        is_same_run = earlier is not None and earlier._session.has_recorded_into(self._config.dump_path)
        if earlier is not None:
            earlier.close()
        if self._is_started_by_user and not is_same_run:
            self._session.mark_older_dump()
        self._batches = ExitStack()
        self._in_batch = False
        if self._config.enable_dataloader:
            self._batches.enter_context(self.hooks.around_batches(self._fetch_batch))
        self._at_exit: Callable[[], None] | None = atexit.register(self._close_at_exit)
        os.register_at_fork(after_in_child=partial(_after_fork, weakref.ref(self)))

    @classmethod
    def latest(cls) -> Debugger:
        if cls._latest is None:
            raise MsprobeError("There is no debugger yet. Create one first: PrecisionDebugger(dump_path=...).")
        return cls._latest

    @property
    def recorder(self) -> CallObserver | None:
        """The observer of calls, between `start` and `stop` of a step that is selected."""
        return self._session.observer

    @on_latest
    def start(
        self,
        model: Any = None,
        token_range: Sequence[int] | None = None,
        rank_id: int | None = None,
        scheduled_tokens: Any = None,
    ) -> None:
        """Begin recording, or resume it within a step.

        `model` is a module or a list of them. `token_range` is the first and last call of the model to record.
        `scheduled_tokens` has the number of tokens of each request in the batch, for `request_id`.
        """
        if model is not None:
            self._models = as_models(self.hooks, model)
        self._reload()
        if rank_id is not None:
            self._session.rank_id = _whole_number(rank_id, "rank_id")
        if self.service.config.dump_path != str(self._session.config.dump_path):
            self._session.move_to(folder_of(self.service))
        self.service.current_iter = self.current_step
        self.service.should_stop_service = self._session.is_over(self.current_step)
        if not self._session.slicer.schedule(scheduled_tokens):
            return
        self._session.start(self.current_step, self._models, None if token_range is None else _model_calls(token_range))

    @on_latest
    def stop(self) -> None:
        """Take every hook off and write the step's files."""
        self._session.stop()

    forward_backward_dump_end = stop

    @on_latest
    def step(self) -> None:
        """End the step. Its files are complete when this returns."""
        self._session.end_step()
        self.current_step += 1
        self._in_batch = False

    @on_latest
    def set_init_step(self, step: int) -> None:
        """Number the present step, for a run that resumes from a checkpoint."""
        self.current_step = _whole_number(step, "The step")

    @on_latest
    def save(self, variable: Any, name: str, save_backward: bool = True) -> None:
        """At level `debug`, record a tensor, a plain value or a container of them, and later its gradients."""
        if not isinstance(name, str) or not name:
            log.warning("msprobe: save() needs a name that is text, not %r. Nothing was saved.", name)
        elif self._session.config.level == "debug" and self._session.selects(self.current_step):
            recording = self._session.open(self.current_step)
            if recording is not None:
                recording.guarded(save_variable, recording, variable, encodable(name), bool(save_backward))

    @on_latest
    def register_custom_api(self, module: Any, api: str, api_prefix: str | None = None) -> None:
        """Record calls of `module.api` as one API, `{api_prefix}.{api}`. The prefix defaults to the module's name."""
        self._custom_apis.register(module, api, api_prefix)

    @on_latest
    def restore_custom_api(self, module: Any, api: str) -> None:
        """Undo `register_custom_api`."""
        self._custom_apis.restore(module, api)

    @on_latest
    def module_dump(self, module: Any, dump_name: str) -> None:
        """Until `module_dump_end`, record `module` as one unit under `dump_name`, at any level, and record no API."""
        if not self.hooks.is_module(module) or not isinstance(dump_name, str):
            given = f"{type(module).__name__} and {type(dump_name).__name__}"
            raise MsprobeError(f"module_dump takes a {self.hooks.framework} module and a name, not {given}.")
        if self.recorder is not None:
            self.recorder.dumped_module = self._session.tree.place(module, dump_name)

    @on_latest
    def module_dump_end(self) -> None:
        """Record APIs again."""
        if self.recorder is not None:
            self.recorder.dumped_module = None

    @on_latest
    def monitor(self, model: Any) -> None:
        """For the task `grad_probe`: watch the gradients of a model, or in MindSpore of an optimizer."""
        self._session.collector.monitor(model)

    @on_latest
    def close(self, complete: bool = True) -> None:
        """End the run, and report options that matched nothing. The end of the program does this too."""
        at_exit, self._at_exit = self._at_exit, None
        if at_exit is not None:
            atexit.unregister(at_exit)
        self._batches.close()
        self._session.close(complete, expected_start=self._is_started_by_user and at_exit is not None)
        self._session = self._new_session()

    def __enter__(self) -> Debugger:
        self.start()
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self._session.end_step(complete=error_type is None)
        self.current_step += 1

    def _close_at_exit(self) -> None:
        # An uncaught exception leaves `last_value` behind: the step that it cut short is not whole.
        self._session.close(complete=not hasattr(sys, "last_value"), expected_start=self._is_started_by_user)

    def _fetch_batch(self, fetch: Callable[..., Any], *args: Any) -> Any:
        """With `enable_dataloader`, a step lasts from one batch to the next."""
        if self._in_batch:
            self.step()
        batch = fetch(*args)
        self.start()
        self._in_batch = True
        return batch

    def _observe(self, observer: Observer, apis: bool) -> AbstractContextManager[None]:
        return self.hooks.observe(observer, apis)

    def _api_observer(self) -> CallObserver | None:
        return None if self._session.config.level == "L0" or self.hooks.is_tracing() else self.recorder

    def _is_model(self, value: Any) -> bool:
        return self.hooks.is_module(value[0] if isinstance(value, list | tuple) and value else value)

    def _load(self) -> None:
        """Read the configuration, and make a session for it."""
        self._loaded_mtime = self._mtime()
        collectors = self._plugins.collectors()
        tasks = {name: collector.Options for name, collector in collectors.items()}
        config = load_config(self._config_path, self._overrides, tasks)
        self._config, self._collector_class = config, collectors[config.task]
        self._session = self._new_session()
        self.config = Settings(str(config.dump_path), config.task, config.level)
        self.service = Service(replace(self.config), lambda: self._session.end_step())

    def _new_session(self) -> Session:
        kind = TraceSession if self._collector_class is Trace else Session
        return kind(self._config, self.hooks, self._collector_class, self._observe)

    def _continues(self, earlier: Debugger) -> bool:
        """Programs make their debugger again in every step, or one for each model. Equal settings mean one run."""
        if earlier._at_exit is None or earlier.hooks.framework != self.hooks.framework or earlier._session.is_deleted:
            return False
        is_same_file = (earlier._config_path, earlier._overrides) == (self._config_path, self._overrides)
        return earlier._config == self._config or (is_same_file and earlier._config.dump_enable is not None)

    def _mtime(self) -> int | None:
        try:
            return None if self._config_path is None else self._config_path.stat().st_mtime_ns
        except OSError:
            return None

    def _reload(self) -> None:
        """With `dump_enable` in the file, an edit takes effect at the next step."""
        session = self._session
        if session.config.dump_enable is None or session.recording is not None or self._mtime() == self._loaded_mtime:
            return
        try:
            self._load()
        except MsprobeError as error:
            log.warning("msprobe: keeping the earlier configuration. %s", error)
        else:
            self._session.continue_from(session)


def _after_fork(debugger: weakref.ref[Debugger]) -> None:
    if (alive := debugger()) is not None:
        alive._session.leave_to_parent()


def _whole_number(value: Any, what: str) -> int:
    if not isinstance(value, int) or isinstance(value, bool) or value < 0:
        raise MsprobeError(f"{what} must be a whole number from 0 up, not {value!r}.")
    return value


def _model_calls(token_range: Any) -> range:
    if (
        not isinstance(token_range, list | tuple)
        or len(token_range) != 2
        or not all(isinstance(bound, int) for bound in token_range)
        or not 0 <= token_range[0] <= token_range[1]
    ):
        raise MsprobeError(
            f"token_range must be [first, last], counting the model's calls from 0, not {token_range!r}."
        )
    return range(token_range[0], token_range[1] + 1)
