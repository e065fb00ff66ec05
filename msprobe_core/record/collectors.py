"""What a task keeps of each call. This is the base class that plugins derive from."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

from msprobe_core.dump.entries import Entry
from msprobe_core.dump.tensors.store import TensorStore
from msprobe_core.errors import MsprobeError
from msprobe_core.numerics.dtypes import Array
from msprobe_core.record.backend import Api, Args, HookManager, Kwargs
from msprobe_core.record.config import Config, TaskOptions
from msprobe_core.record.values.readings import Readings
from msprobe_core.record.values.slicing import Slicer


class LiveRecord:
    """A record that is being made."""

    __slots__ = ("allocates", "api", "body", "held", "is_extra", "name", "sketched")

    def __init__(self, name: str, body: Entry, api: Api | None = None) -> None:
        self.name = name
        self.body = body
        self.api = api
        """None for a module."""
        self.allocates = api is not None and api.facts.allocates
        """Whether its outputs are memory that holds no values yet."""
        self.sketched = api is None
        """Whether its tensors get row sketches."""
        self.is_extra = False
        """Whether the level leaves it out of `data`. It is then a frame with summaries, which no collector sees."""
        self.held: list[tuple[str, Entry, Array]] = []
        """Copies that a collector keeps until the record ends: the row's name, its entry, and the values."""


@dataclass(frozen=True)
class Context:
    """What a collector works with."""

    config: Config
    hooks: HookManager
    values: Readings
    store: TensorStore
    rank: int
    slicer: Slicer


class Collector:
    """Keeps the summary of every tensor. Its methods run on the training thread, hidden from the framework's hooks."""

    Options: ClassVar[type[TaskOptions]] = TaskOptions
    """The keys that the task accepts under its name in the configuration."""
    wants_data: ClassVar[bool] = True
    """False if the names and the hierarchy are enough."""
    wants_sketches: ClassVar[bool] = False
    """True to keep row sketches and the values of small tensors too, unless the configuration turns them off."""
    wants_extra_frames: ClassVar[bool] = False
    """True if its dumps are compared, so that they need what the level leaves out of `data` too."""

    saves_weights: ClassVar[bool] = False
    """True if it copies every weight to the host, so that looking for a grid in one adds no wait."""

    observes_calls: ClassVar[bool] = True
    """False for a task that does all its work from `monitor`; `start`, `stop` and `step` then do nothing."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self.options: Any = context.config.options
        self.step = 0
        self.finished = False
        """Set once the task has all that it wants; nothing more is recorded."""
        self.only_summarises = False
        """Whether `tensor` would do no more than it does in this class, so that it need not be called."""

    def begin_step(self, step: int) -> None:
        self.step = step
        self.context.slicer.begin_step()

    def tensor(self, record: LiveRecord, tensor: Any, row: str, produced: bool) -> Entry:
        """The entry for one tensor of `record`. Inputs come before the call runs, outputs after it."""
        return self.context.values.entry(tensor, row, produced, produced and record.allocates, record.sketched)

    def run(self, record: LiveRecord, func: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        """Make a selected API call. An exception from here reaches the program, as the call's own would."""
        return func(*args, **kwargs)

    def keep(self, record: LiveRecord) -> bool:
        """Whether a finished record goes into the dump."""
        return True

    def monitor(self, target: Any) -> None:
        """Called by the debugger's `monitor`, with a model or an optimizer."""
        raise MsprobeError(f"monitor() is for the task 'grad_probe', not {self.context.config.task!r}. Use start().")

    def close(self) -> None:
        """The run has ended."""

    def hold(self, record: LiveRecord, tensor: Any, row: str, entry: Entry) -> Entry:
        """Keep a copy of the tensor's present values in `record.held`. Returns the entry to use for it."""
        array = self.context.hooks.tensors.to_numpy(tensor)
        if array is not None:
            entry = self.context.values.copy(entry)
            record.held.append((row, entry, array.copy()))
        return entry

    def save_held(self, record: LiveRecord) -> None:
        for row, entry, array in record.held:
            entry["data_name"] = self.context.store.save(row, array)
