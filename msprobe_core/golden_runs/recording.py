"""Record one block of a test, so that the dump is small and does not depend on how pytest was started."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from msprobe_core.dump.entries import Entry
from msprobe_core.errors import MsprobeError
from msprobe_core.io.settings import choose
from msprobe_core.plugins import Plugins
from msprobe_core.record.backend import HookManager
from msprobe_core.record.calls.module_tree import as_models, named_modules
from msprobe_core.record.calls.stacks import Stacks
from msprobe_core.record.collectors import Context
from msprobe_core.record.config import load_config
from msprobe_core.record.session import Session
from msprobe_core.record.tasks import StatisticsTask
from msprobe_core.record.values.readings import Readings


@contextmanager
def recording(model: Any, level: str, folder: Path, project: Path) -> Iterator[Path]:
    """Gives the folder of the dump's files. They are whole once the block has ended."""
    hooks = _hooks_for(model)
    options = {"dump_path": folder, "level": choose(level, ("L0", "mix"), "level")}
    models = as_models(hooks, model)

    class SmallStatistics(StatisticsTask):
        def __init__(self, context: Context) -> None:
            super().__init__(replace(context, values=_SmallReadings(hooks, models)))

    session = Session(load_config(None, options, {"statistics": StatisticsTask.Options}), hooks, SmallStatistics)
    session.rank_id = 0
    session.stacks = Stacks(hooks.library_paths(), project, caller="_pytest.")
    try:
        session.start(0, models, None)
        if session.recording is None:
            raise MsprobeError(f"Cannot write to {folder}. Set TMPDIR to a folder with room.")
        yield session.recording.writer.folder
    finally:
        session.end_step()
        session.release()


class _SmallReadings(Readings):
    """No row sketches of weight matrices or their gradients. They would be most of the file."""

    def __init__(self, hooks: HookManager, models: dict[str, Any]) -> None:
        super().__init__(hooks.tensors)
        modules = (module for model in models.values() for _, module in named_modules(hooks, model))
        shapes = {self._shape(weight) for module in modules for weight in hooks.parameters(module).values()}
        self._matrices = {shape for shape in shapes if len(shape) > 1}

    def entry(
        self, tensor: Any, row: str, produced: bool, unset: bool = False, sketched: bool = False, part: Any = None
    ) -> Entry:
        return super().entry(tensor, row, produced, unset, sketched and self._shape(tensor) not in self._matrices, part)

    def entry_aside(self, tensor: Any, row: str, sketched: bool) -> Entry:
        return super().entry_aside(tensor, row, sketched=False)

    def _shape(self, tensor: Any) -> tuple[int, ...]:
        return tuple(self._tensors.describe(tensor).get("shape") or ())


def _hooks_for(model: Any) -> HookManager:
    first = model[0] if isinstance(model, list | tuple) and model else model
    for backend in Plugins().backends().values():
        if backend.is_imported() and backend.create is not None and (hooks := backend.create()).is_module(first):
            return hooks
    raise MsprobeError(
        f"msprobe_golden takes a module of PyTorch or MindSpore, or a list of them, not {type(first).__name__}."
        " If it is one, run `msprobe doctor` to see whether its backend is installed."
    )
