"""The hook manager for MindSpore."""

import atexit
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from types import MethodType
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import amp, communication, nn

from msprobe_core.record import dropout
from msprobe_core.record.backend import Args, HookManager, Kwargs, Observer, Update
from msprobe_core.record.config import Config
from msprobe_core.record.patching import patched, subclasses
from msprobe_mindspore import cells, collectives, kernels, optimizers, seeding
from msprobe_mindspore.apis import Primitives, add_functions, add_methods, add_primitives
from msprobe_mindspore.autograd import MindSporeAutograd, has_gradient_hooks
from msprobe_mindspore.compiled import GraphCompilation
from msprobe_mindspore.experiments import MindSporeExperiments
from msprobe_mindspore.internals import dispatching_inline, executor, reduced_precision
from msprobe_mindspore.patches import PatchSet
from msprobe_mindspore.tensors import MindSporeTensors

log = logging.getLogger("msprobe")


class RuntimeHooks(HookManager):
    """What MindSpore and MindTorch have in common: the tensors, the autograd graph and the devices."""

    autograd: MindSporeAutograd | None

    def __init__(self) -> None:
        self.tensors = MindSporeTensors()
        self.autograd = MindSporeAutograd() if has_gradient_hooks() else None
        self.patches = PatchSet()
        if self.autograd is None:
            log.warning(
                "msprobe: MindSpore %s has no hooks on its gradients, so only forward calls are recorded."
                ' To record gradients, run: pip install "mindspore>=2.10"',
                ms.__version__,
            )
        if not np.__version__.startswith("1."):
            log.warning(
                'msprobe: MindSpore does not support NumPy %s, and some of its ops fail. Run: pip install "numpy<2"',
                np.__version__,
            )
            with suppress(SystemError):  # let the failure cost this op, and not a record or the program's first op
                (ms.Tensor([1.0]) * ms.Tensor([1.0])).asnumpy()

    def is_on_host(self, tensor: Any) -> bool:
        return self.devices() == ["cpu"]

    def library_paths(self) -> tuple[str, ...]:
        return str(Path(ms.__file__).parent), str(Path(__file__).parent)

    def rank(self) -> int:
        return communication.get_rank() if collectives.is_initialised() else super().rank()

    def environment(self) -> dict[str, Any]:
        return {
            "version": ms.__version__,
            "device": self.devices()[-1],
            "world_size": communication.get_group_size() if collectives.is_initialised() else 1,
            "deterministic": ms.get_context("deterministic") == "ON",
            **reduced_precision(self.devices()[-1]),
        }

    def random_functions(self) -> list[tuple[str, Any, Iterable[str]]]:
        return seeding.random_functions()

    def initial_seed(self) -> int | None:
        return ms.get_seed()

    def devices(self) -> list[str]:
        target = ms.get_context("device_target")
        return ["cpu"] if target == "CPU" else ["cpu", "npu" if target == "Ascend" else target.lower()]


class MindSporeHooks(RuntimeHooks):
    framework = "mindspore"
    module_prefix = "Cell"
    optimizer_takes_gradients = True
    data_packages = ("mindspore.dataset",)

    def __init__(self) -> None:
        super().__init__()
        self.experiments = MindSporeExperiments()
        self._primitives = Primitives()
        self._kernel_config: Config | None = None
        self._compiler = GraphCompilation(self._hide)
        self._gradients: dict[int, Sequence[Any]] = {}
        """By the id of each optimizer that is running, its argument."""
        self._further_patches: list[PatchSet] = []

    @contextmanager
    def observe(self, observer: Observer, apis: bool) -> Iterator[None]:
        def call_cell(original: Callable[..., Any], cell: Any, /, *args: Any, **kwargs: Any) -> Any:
            if self._compiler.running:
                return original(cell, *args, **kwargs)
            if cells.is_wrapper(cell):
                return _call_wrapper(observer, original, cell, args, kwargs)
            if isinstance(cell, optimizers.OPTIMIZERS):
                self._gradients[id(cell)] = args[0] if args else next(iter(kwargs.values()), ())
                try:
                    with observer.optimizer_step(cell):
                        return original(cell, *args, **kwargs)
                finally:
                    self._gradients.pop(id(cell), None)
            return observer.call_module(cell, MethodType(original, cell), args, kwargs)

        with ExitStack() as undo:
            undo.enter_context(patched(nn.Cell, "__call__", call_cell))
            undo.enter_context(self._compiler.reported_to(observer, apis))
            undo.enter_context(self._applied(_scaler_patches(), observer))
            undo.enter_context(self._applied(_dropout_patches(), observer))
            if apis:
                if not self.patches:
                    add_functions(self.patches)
                add_primitives(self.patches, self._primitives)
                undo.enter_context(dispatching_inline())
                undo.enter_context(self.patches.applied(observer))
            yield

    @contextmanager
    def observe_early(self, observer: Observer) -> Iterator[None]:
        """A program may keep a function that it has looked up, and the compiler cannot parse a replaced one."""
        patches = PatchSet()
        add_methods(patches)
        add_primitives(patches, self._primitives)
        with self.observe(observer, apis=False), self._applied(patches, observer):
            yield

    def is_module(self, value: Any) -> bool:
        return isinstance(value, nn.Cell)

    def children(self, module: Any) -> Iterable[tuple[str, Any]]:
        return cells.children(module)

    def parameters(self, module: Any) -> Mapping[str, Any]:
        return {name: value for name, value in cells.own_parameters(module).items() if cells.is_weight(name, value)}

    def unwrap(self, module: Any) -> Any:
        return cells.unwrap(module)

    def buffers(self, module: Any) -> Mapping[str, Any]:
        frozen = {n: value for n, value in cells.own_parameters(module).items() if not cells.is_weight(n, value)}
        return frozen | cells.other_state(module)

    def settings(self, owner: Any) -> Mapping[str, Any]:
        return optimizers.settings(owner) if isinstance(owner, optimizers.OPTIMIZERS) else cells.cell_settings(owner)

    def pending_update(self, optimizer: Any) -> Update | None:
        return optimizers.pending_update(optimizer, self._gradients[id(optimizer)])

    def losses_reported_to(self, report: Callable[[Any], None]) -> AbstractContextManager[None]:
        def end_graph(
            original: Callable[..., Any], runner: Any, function: Any, output: Any, /, *args: Any, **kwargs: Any
        ) -> None:
            original(runner, function, output, *args, **kwargs)
            loss = output[0] if isinstance(output, tuple) and output else output
            if isinstance(loss, self.tensors.type):
                report(loss)

        return patched(type(executor), "end_graph", end_graph)

    def is_tracing(self) -> bool:
        return bool(self._compiler.running)

    def around_batches(self, around: Callable[..., Any]) -> AbstractContextManager[None]:
        return patched(ms.dataset.engine.iterators.Iterator, "__next__", around)

    def kernel_dump(self, config: Config, folder: Path) -> AbstractContextManager[None]:
        if self._kernel_config is not config:
            kernels.configure(config, self.rank())
            atexit.register(kernels.warn_if_empty, config, self.rank())
            self._kernel_config = config
        return nullcontext()

    @contextmanager
    def _applied(self, patches: PatchSet, observer: Observer) -> Iterator[None]:
        self._further_patches.append(patches)
        try:
            with patches.applied(observer):
                yield
        finally:
            self._further_patches.remove(patches)

    @contextmanager
    def _hide(self) -> Iterator[None]:
        with ExitStack() as hidden:
            for patches in (self.patches, *reversed(self._further_patches)):
                hidden.enter_context(patches.lifted())
            if self.autograd is not None:
                hidden.enter_context(self.autograd.unhooked())
            yield


def _call_wrapper(observer: Observer, original: Callable[..., Any], cell: Any, args: Args, kwargs: Kwargs) -> Any:
    if not isinstance(cell, nn.TrainOneStepWithLossScaleCell):
        return original(cell, *args, **kwargs)
    observer.loss_scaled(cell.scale_sense)
    return _report_update(observer, original, (cell, *args), kwargs)


def _scaler_patches() -> PatchSet:
    patches = PatchSet()
    for kind in subclasses(amp.LossScaler):
        for name, report in (("scale", _report_scale), ("adjust", _report_update)):
            if name in vars(kind):
                patches.add(kind, name, report)
    return patches


def _dropout_patches() -> PatchSet:
    """Unlike the core's patch, this one comes off while the compiler runs."""
    patches = PatchSet()
    patches.add(dropout, "note_removed", _report_dropout)
    return patches


def _report_dropout(observer: Observer, original: Callable[..., Any], args: Args, kwargs: Kwargs) -> None:
    observer.dropout_removed(*args)
    original(*args)


def _report_update(observer: Observer, original: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
    result = original(*args, **kwargs)
    observer.loss_scale_updated()
    return result


def _report_scale(observer: Observer, original: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
    if (scale := getattr(args[0], "scale_value", None)) is not None:
        observer.loss_scaled(scale)
    return original(*args, **kwargs)
