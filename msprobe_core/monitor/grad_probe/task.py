"""The task `grad_probe`: a summary of each gradient before each optimizer step, and the signs of its elements."""

import builtins
import hashlib
import logging
import math
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal

import msgspec
import numpy as np

from msprobe_core.errors import MsprobeError, did_you_mean
from msprobe_core.io.atomic import replacing, write_file
from msprobe_core.io.cells import text_cell
from msprobe_core.io.tables import format_rows
from msprobe_core.monitor.access import around, attached_gradient
from msprobe_core.monitor.output.appending import file_stem, set_aside
from msprobe_core.monitor.sampling.samples import statistics
from msprobe_core.monitor.sampling.selection import Model
from msprobe_core.numerics.dtypes import Array
from msprobe_core.numerics.summary import summarise
from msprobe_core.record.backend import PassiveObserver, count_ranks, has_launcher
from msprobe_core.record.calls.module_tree import as_models
from msprobe_core.record.collectors import Collector, Context
from msprobe_core.record.config import TaskOptions
from msprobe_core.record.guard import Guard, WarnOnce

log = logging.getLogger("msprobe")


class GradProbeOptions(TaskOptions, kw_only=True):
    grad_level: Literal["L0", "L1", "L2"] = "L1"
    param_list: builtins.list[str] = []
    bounds: builtins.list[int | float] = msgspec.field(default_factory=lambda: [-1, 0, 1])

    def __post_init__(self) -> None:
        super().__post_init__()
        if any(low >= high for low, high in pairwise(self.bounds)):
            raise ValueError("`bounds` must ascend, such as [-1, 0, 1]")


class GradProbe(Collector, PassiveObserver):
    Options = GradProbeOptions
    observes_calls = False

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._attached = ExitStack()
        self._named: dict[int, tuple[str, Any]] = {}
        self._step_counter: Any = None
        self._folder: Path | None = None
        self._guard, self._warn_once = Guard(context.hooks, self._report_failure, active=True), WarnOnce()

    def monitor(self, target: Any) -> None:
        self.close()
        hooks = self.context.hooks
        parameters = getattr(target, "parameters", None)
        if isinstance(parameters, tuple):  # MindSpore's optimizer, which is called with the gradients
            self._choose((parameter.name, parameter) for parameter in parameters)

            def before(gradients: Sequence[Any], *_: Any, **__: Any) -> None:
                self._probe(zip(parameters, gradients))

            self._attached.enter_context(around(target, "__call__", before, lambda: None))
        elif hooks.optimizer_takes_gradients:
            raise MsprobeError("Here the gradients are the optimizer's arguments: call monitor(optimizer).")
        else:
            model = Model(hooks, list(as_models(hooks, target).values()), squash=False)
            prefix = "{}." if len(model.stages) > 1 else ""
            self._choose((prefix.format(part.stage) + part.path, part.value) for part in model.choose_weights(()))
            self._attached.enter_context(hooks.observe(self, apis=False))

    def optimizer_step(self, optimizer: Any) -> AbstractContextManager[None]:
        """Only the first optimizer to step counts steps, so that a second or a nested one does not count twice."""
        held = (parameter for group in optimizer.param_groups for parameter in group["params"])
        if self._step_counter is None and (
            any(id(parameter) in self._named for parameter in held) or self._uses_copies()
        ):
            self._step_counter = optimizer
        if optimizer is self._step_counter:
            self._probe((parameter, attached_gradient(parameter)) for _, parameter in self._named.values())
        return nullcontext()

    def close(self) -> None:
        self._attached.close()
        self._step_counter = None

    def _uses_copies(self) -> bool:
        """Whether the optimizer holds master copies, and not the parameters."""
        return any(hasattr(parameter, "main_grad") for _, parameter in self._named.values())

    def _choose(self, named: Iterable[tuple[str, Any]]) -> None:
        known, wanted = dict(named), self.options.param_list
        for name in (name for name in wanted if name not in known):
            log.warning("msprobe: %r in `param_list` matches no parameter.%s", name, did_you_mean(name, known, 3))
        self._named = {id(value): (name, value) for name, value in known.items() if name in wanted or not wanted}

    def _probe(self, gradients: Iterable[tuple[Any, Any]]) -> None:
        config, hooks = self.context.config, self.context.hooks
        step, self.step = self.step, self.step + 1
        if step in config.steps and hooks.rank() in config.ranks:
            self._guard.run(self._write, step, gradients)

    def _report_failure(self, error: Exception) -> None:
        self._warn_once("lost", f"the gradients of step {self.step - 1} are lost ({error}). Training goes on.")

    def _write(self, step: int, gradients: Iterable[tuple[Any, Any]]) -> None:
        folder, level = self._folder or self._claim_folder(), self.options.grad_level
        rows = []
        for parameter, gradient in gradients:
            if gradient is None or id(parameter) not in self._named:
                continue
            name, array = self._named[id(parameter)][0], self.context.hooks.tensors.to_numpy(gradient)
            if array is not None and array.size:
                array = array if array.dtype == np.float64 else array.astype(np.float32, copy=False)
                rows.append({"param_name": text_cell(name), **self._describe(array)})
                if level != "L0":
                    (folder / f"step{step}").mkdir(exist_ok=True)
                    signs = folder / f"step{step}" / f"{file_stem(name)}.npy"
                    with replacing(signs) as path, path.open("wb") as file:
                        np.save(file, array > 0)
        table = [list(rows[0]) if rows else ["param_name"], *(list(row.values()) for row in rows)]
        write_file(folder / f"grad_summary_{step}.csv", format_rows(table))

    def _describe(self, array: Array) -> dict[str, Any]:
        row: dict[str, Any] = {}
        if self.options.grad_level == "L0":
            row["MD5"] = hashlib.md5(array.astype(np.float32).tobytes(), usedforsecurity=False).hexdigest()
        elif self.options.grad_level == "L2":
            for low, high in pairwise([-math.inf, *self.options.bounds, math.inf]):
                inside = np.count_nonzero((array > low if low > -math.inf else True) & (array <= high))
                row[f"({low}, {high}{')' if high == math.inf else ']'}"] = inside / array.size
            row["=0"] = 1 - np.count_nonzero(array) / array.size
        found = statistics(summarise(array), array.size)
        return row | {op: found[op] for op in ("max", "min", "norm")} | {"shape": list(array.shape)}

    def _claim_folder(self) -> Path:
        """An earlier run's gradients are kept beside the new ones."""
        config, hooks = self.context.config, self.context.hooks
        folder = config.dump_path / f"rank{hooks.rank()}"
        set_aside(folder)
        world_size = count_ranks(hooks)
        for table in list(config.dump_path.glob("rank*/grad_summary_*.csv")):
            rank = table.parent.name.removeprefix("rank")
            if rank.isdecimal():
                has_no_process = int(rank) >= world_size and (world_size > 1 or not has_launcher())
                if has_no_process or int(rank) not in config.ranks:
                    with suppress(FileNotFoundError):  # another rank has just moved it
                        set_aside(table.parent)
        folder.mkdir(parents=True)
        self._folder = folder
        return folder
