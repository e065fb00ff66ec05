"""mindstudio-probe's `load`: give the listed module calls the inputs that a dump holds under their names."""

from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from msprobe_core.errors import MsprobeError, did_you_mean
from msprobe_core.record.backend import Args, HookManager, Kwargs
from msprobe_core.record.calls.module_tree import ModulePath, ModuleTree
from msprobe_core.record.config import Load
from msprobe_core.record.guard import Guard, WarnOnce
from msprobe_core.record.isolation.golden import GoldenRun, GoldenSteps
from msprobe_core.record.isolation.isolator import experiments_of
from msprobe_core.record.isolation.observers import AroundModules
from msprobe_core.record.step import StepRecording
from msprobe_core.record.values.nested import map_arguments


class InputLoader:
    """What cannot be loaded is told once, and changes nothing."""

    def __init__(self, load: Load, hooks: HookManager) -> None:
        self._load, self._hooks, self._experiments = load, hooks, experiments_of(hooks)
        self._steps = GoldenSteps(Path(load.path).expanduser().absolute())
        self._warn_once = WarnOnce()
        self._golden: GoldenRun | None = None
        self._tree, self._attached = ModuleTree(hooks), ExitStack()
        self._step: int | None = None
        self._counts: Counter[str] = Counter()
        self._seen: set[str] = set()

    def start(self, step: int, rank: int, models: dict[str, Any], recording: StepRecording | None) -> None:
        """After the recorder has started, so that it sees the loaded inputs."""
        self.stop()
        if step != self._step:
            self._step, self._counts = step, Counter()
            self._golden = self._steps.get(step, rank) if self._load.selects(step, rank) else None
        if self._golden is not None:
            for path, model in models.items():
                self._tree.add(model, path)
            guard = recording.guard if recording else Guard(self._hooks, self._report_failure, active=True)
            observer = AroundModules(self._tree, partial(self._call, guard.run), finds_models=not models)
            self._attached.enter_context(self._hooks.observe(observer, apis=False))

    def stop(self) -> None:
        self._attached.close()

    def _report_failure(self, error: Exception) -> None:
        self._warn_once("failure", f"`load` could not replace an input ({type(error).__name__}: {error}).")

    def _call(
        self, hidden: Callable[..., Any], place: ModulePath, func: Callable[..., Any], args: Args, kwargs: Kwargs
    ) -> Any:
        name = f"{place.label}.forward.{self._counts[place.label]}"
        self._counts[place.label] += 1
        self._seen.add(name)
        if name in self._load.modules:

            def loaded(path: str, tensor: Any) -> Any:
                return self._loaded(f"{name}.{path}", tensor)

            args, kwargs = hidden(map_arguments, args, kwargs, self._hooks.tensors.type, loaded) or (args, kwargs)
        return func(*args, **kwargs)

    def complaints(self) -> list[str]:
        return [
            f"`load`: {name} was never called.{did_you_mean(name, self._seen)}"
            for name in self._load.modules
            if self._seen and name not in self._seen
        ]

    def _loaded(self, row: str, tensor: Any) -> Any:
        assert self._golden is not None
        if row not in self._golden.leaves:
            self._warn_once(row, f"`load`: {self._golden.dump.folder} has no tensor {row}, so the run's own is kept.")
            return tensor
        try:
            values = self._golden.load(row)
        except MsprobeError as error:
            self._warn_once(row, f"`load`: {error}")
            return tensor
        if values.shape == tuple(tensor.shape):
            return self._experiments.substitute(tensor, values, lambda gradient: None)
        self._warn_once(
            row,
            f"`load`: {row} has shape {list(values.shape)} in the dump and {list(tensor.shape)} here. It is used all"
            " the same, and no gradient passes it.",
        )
        return self._experiments.tensor(values, tensor)
