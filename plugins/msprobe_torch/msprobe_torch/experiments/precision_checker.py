"""mindstudio-probe's `PrecisionChecker`: chosen modules, compiled, against their eager forms on the same inputs."""

import copy
import math
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from msprobe_core.errors import MsprobeError
from msprobe_core.experiment.compiled import CallSaver, CompiledDifference, Replay
from msprobe_core.experiment.models import LiveModel
from msprobe_core.experiment.state.snapshot import ModelSnapshot
from msprobe_core.io.atomic import write_file
from msprobe_core.io.cells import as_text, printable
from msprobe_core.io.tables import format_rows
from msprobe_core.numerics.dtypes import Array, canonical_dtype, roundoff
from msprobe_core.numerics.pairwise import pair_sums
from msprobe_core.record.backend import Args, Kwargs
from msprobe_core.record.calls.module_tree import ModulePath, ModuleTree
from msprobe_core.record.isolation.golden import GRADIENT
from msprobe_core.record.isolation.observers import AroundModules
from msprobe_torch.experiments.compile_stages import TorchCompiler
from msprobe_torch.hooks import TorchHooks

_COLUMNS = "module_name check_type tensor_index status max_abs_diff mean_abs_diff max_rel_diff shape note".split()
_CHECKS = ("fwd_input", "fwd_output", "grad_input", "grad_output", "grad_parameters")


@dataclass
class TensorDiff:
    max_abs: float
    mean_abs: float
    max_rel: float
    allclose: bool
    """Whether rounding explains the difference, or it is within the checker's `threshold`."""
    shape: tuple[int, ...]


@dataclass
class ModuleDiff:
    name: str
    note: str = ""
    fwd_input: list[TensorDiff] = field(default_factory=list)
    fwd_output: list[TensorDiff] = field(default_factory=list)
    grad_input: list[TensorDiff] = field(default_factory=list)
    grad_output: list[TensorDiff] = field(default_factory=list)
    grad_parameters: list[TensorDiff] = field(default_factory=list)

    def tensors(self) -> Iterator[tuple[str, int, TensorDiff]]:
        return (
            (check, index, difference) for check in _CHECKS for index, difference in enumerate(getattr(self, check))
        )


@dataclass
class CompareResult:
    loss_eager: float
    loss_compiled: float
    diffs: list[ModuleDiff]

    @property
    def loss_diff(self) -> float:
        return abs(self.loss_eager - self.loss_compiled)

    @property
    def all_pass(self) -> bool:
        """False also if nothing was checked."""
        passed = [difference.allclose for diff in self.diffs for *_, difference in diff.tensors()]
        return bool(passed) and all(passed)


class PrecisionChecker:
    """Choose modules, or none for the whole model. Then `compare`, or in a training loop `install` and `collect`."""

    def __init__(
        self,
        backend: Any = "aot_eager",
        threshold: float = 1e-4,
        dump_graphs: bool = False,
        graph_dir: str | os.PathLike[str] = "./graph_dump",
        cast_dtype: Any = None,
        capture_input: bool = True,
        single_pass: bool = True,
    ) -> None:
        self.backend, self.threshold, self.cast_dtype = backend, threshold, cast_dtype
        self.dump_graphs, self.graph_dir = dump_graphs, Path(graph_dir)
        self.capture_input, self.single_pass = capture_input, single_pass
        self._hooks = TorchHooks()
        self._wrapped: dict[Any, str | None] = {}
        self._ignored: list[Any] = []
        self._installed: _Installation | None = None
        self._loss = math.nan
        self._graphs = 0

    def wrap(self, module: Any, name: str | None = None) -> Any:
        self._wrapped[module] = name
        return module

    def wrap_by_policy(self, model: Any, module_types: Any) -> Any:
        self._wrapped |= dict.fromkeys(_instances(model, module_types))
        return model

    def wrap_all_children(self, model: Any, depth: int = 1) -> Any:
        """A list or dict of modules is never called, so its members stand for it."""
        for child in model.children():
            is_container = isinstance(child, torch.nn.ModuleList | torch.nn.ModuleDict)
            if is_container or (depth > 1 and any(child.children())):
                self.wrap_all_children(child, depth - (not is_container))
            else:
                self._wrapped.setdefault(child)
        return model

    def ignore(self, module: Any) -> Any:
        self._ignored.append(module)
        return module

    def ignore_by_policy(self, model: Any, module_types: Any) -> Any:
        self._ignored += _instances(model, module_types)
        return model

    def compare(self, fn: Callable[[Any], Any], model: Any) -> CompareResult:
        """`fn(model)` runs forward and backward, and returns the loss. It is given a copy, without dropout."""
        chosen, live = self._chosen(model), LiveModel(self._hooks, model, "checked")
        device = next((parameter.device.type for parameter in model.parameters()), "cpu")

        def run(twin: Any) -> float:
            autocast = nullcontext() if self.cast_dtype is None else torch.autocast(device, self.cast_dtype)
            with (
                live.restoring(ModelSnapshot(self._hooks, ())) as interrupts,
                live.experiments.without_dropout(),
                autocast,
            ):
                return _number(interrupts.allowing(fn, twin))

        eager = math.nan if self.single_pass else run(copy.deepcopy(model))
        twin, chosen = copy.deepcopy((model, chosen))
        with _Installation(self, twin, chosen) as installation:
            compiled = run(twin)
        return CompareResult(eager, compiled, installation.diffs())

    def install(self, model: Any) -> Any:
        """Until `collect`, the chosen modules run compiled."""
        if self._installed is not None:
            self._installed.close()
        self._installed, self._loss = _Installation(self, model, self._chosen(model)), math.nan
        return model

    def record_loss(self, loss: Any) -> None:
        self._loss = _number(loss)

    def collect(self, loss: Any = None) -> CompareResult:
        installation, self._installed = self._installed, None
        if installation is None:
            raise MsprobeError("There is nothing to collect. Call install(model), run one step, and then collect().")
        installation.close()
        return CompareResult(math.nan, self._loss if loss is None else _number(loss), installation.diffs())

    def report(self, result: CompareResult, csv_path: str | os.PathLike[str] | None = None) -> None:
        losses = f"eager {result.loss_eager:.6g}, compiled {result.loss_compiled:.6g}"
        status = "PASS" if result.all_pass else "FAIL"
        rows: list[list[Any]] = [["LOSS", "loss", "", status, result.loss_diff, "", "", "", losses]]
        print(f"{status}: the loss is {losses}")
        for diff in result.diffs:
            name, failed = (
                as_text(diff.name),
                [check for check, _, difference in diff.tensors() if not difference.allclose],
            )
            for check, index, difference in diff.tensors():
                numbers = difference.max_abs, difference.mean_abs, difference.max_rel
                rows.append(
                    [name, check, index, "PASS" if difference.allclose else "FAIL", *numbers, difference.shape, ""]
                )
            if diff.note:
                rows.append([name, "", "", "SKIP", "", "", "", "", diff.note])
            word = "SKIP" if diff.note else "FAIL" if failed else "PASS"
            print(f"{word}  {printable(diff.name)}  {diff.note or ', '.join(dict.fromkeys(failed))}".rstrip())
        if csv_path is not None:
            write_file(Path(csv_path), format_rows([_COLUMNS, *rows]))

    def _chosen(self, model: Any) -> dict[Any, str]:
        ignored = {inner for module in self._ignored for inner in module.modules()}
        paths = {module: path or type(module).__name__ for path, module in model.named_modules()}
        wrapped = self._wrapped or {model: None}
        return {
            module: wrapped[module] or path
            for module, path in paths.items()
            if module in wrapped and module not in ignored
        }

    def _save_graph(self, graph: Any, inputs: Any) -> Any:
        write_file(self.graph_dir / f"graph{self._graphs}.py", graph.print_readable(print_output=False))
        self._graphs += 1
        return torch._dynamo.lookup_backend(self.backend)(graph, inputs)


class _Installation(ExitStack):
    """Until it is closed, the chosen modules run compiled and their first calls are saved."""

    def __init__(self, checker: PrecisionChecker, model: Any, chosen: dict[Any, str]) -> None:
        super().__init__()
        self._checker, self._model, self._chosen = checker, LiveModel(checker._hooks, model, "checked"), chosen
        backend = checker._save_graph if checker.dump_graphs else checker.backend
        compiler = TorchCompiler(torch.compile(backend=backend))
        self._compiled = {module: compiler.compile(module) for module in chosen}
        tree = ModuleTree(checker._hooks)
        tree.add(model)
        self._saver = CallSaver(tree, compiler, set(map(id, chosen)))
        self.enter_context(checker._hooks.observe(AroundModules(tree, self._call), apis=False))

    def diffs(self) -> list[ModuleDiff]:
        calls = {place.module(): (place, call) for place, call in self._saver.saved.values()}
        dtypes = {self._model.dtype_of(parameter) for parameter in self._model.parameters()} | {
            str(self._checker.cast_dtype)
        }
        precision = max(("float32", *map(canonical_dtype, dtypes)), key=roundoff)
        diffs = [ModuleDiff(name) for name in self._chosen.values()]
        for module, diff in zip(self._chosen, diffs):
            if module not in calls:
                diff.note = "it was not called, or only inside another chosen module"
                continue
            with torch.enable_grad():
                self._fill(diff, Replay(self._model, *calls[module], precision, gradients=True))
        return diffs

    def _call(self, place: ModulePath, func: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        return self._saver.save(place, self._compiled.get(place.module(), func), args, kwargs)

    def _fill(self, diff: ModuleDiff, replay: Replay) -> None:
        """Both forms are given the same inputs and gradients, so those rows only show their shapes."""
        compiled = replay.run(self._compiled[replay.place.module()])
        diff.fwd_input = [TensorDiff(0, 0, 0, True, shape) for shape in replay.shapes if self._checker.capture_input]
        diff.grad_output = [TensorDiff(0, 0, 0, True, seed.shape) for seed in replay.seeds.values()]
        for difference in replay.differences(compiled):
            path = difference.path
            of_input = path.startswith(("input.", "kwargs."))
            check = "fwd_output" if not path.endswith(GRADIENT) else "grad_input" if of_input else "grad_parameters"
            getattr(diff, check).append(self._measure(compiled.get(path), replay.eager[path], difference))

    def _measure(self, compiled: Array | None, eager: Array, difference: CompiledDifference) -> TensorDiff:
        passes = difference.error <= max(difference.bound, self._checker.threshold)
        if compiled is None or compiled.shape != eager.shape:
            return TensorDiff(math.nan, math.nan, math.nan, passes, eager.shape)
        sums, mean = pair_sums(compiled, eager), np.abs(compiled.astype(np.float64) - eager.astype(np.float64)).mean()
        return TensorDiff(sums.largest, float(mean), sums.largest_relative, passes, eager.shape)


def _instances(model: Any, module_types: Any) -> list[Any]:
    kinds = module_types if isinstance(module_types, type) else tuple(module_types)
    return [module for module in model.modules() if isinstance(module, kinds)]


def _number(loss: Any) -> float:
    return math.nan if loss is None else float(loss.detach() if isinstance(loss, torch.Tensor) else loss)
