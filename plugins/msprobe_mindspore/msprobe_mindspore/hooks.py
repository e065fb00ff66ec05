"""The hook manager for MindSpore."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import MethodType
from typing import Any

import mindspore as ms
from mindspore import communication, nn
from mindspore.graph.api import _JitExecutor

from msprobe_core.record.backend import HookManager, Observer
from msprobe_core.record.patching import patched
from msprobe_mindspore import apis as catalogue
from msprobe_mindspore import cells, collectives
from msprobe_mindspore.autograd import MindSporeAutograd
from msprobe_mindspore.patches import Patches
from msprobe_mindspore.tensors import MindSporeTensors


class MindSporeHooks(HookManager):
    framework = "mindspore"
    module_prefix = "Cell"

    def __init__(self) -> None:
        self.tensors = MindSporeTensors()
        self.autograd = self._autograd = MindSporeAutograd()
        self._primitives = catalogue.Primitives()
        self._patches = Patches()

    @contextmanager
    def observe(self, observer: Observer, apis: bool) -> Iterator[None]:
        def call_cell(original: Callable[..., Any], cell: Any, /, *args: Any, **kwargs: Any) -> Any:
            if isinstance(cell, cells.OPTIMIZERS):
                with observer.optimizer_step(cell):
                    return original(cell, *args, **kwargs)
            return observer.call_module(cell, MethodType(original, cell), args, kwargs)

        def call_jit(original: Callable[..., Any], executor: Any, /, *args: Any, **kwargs: Any) -> Any:
            with self._patches.lifted(), self._autograd.unhooked():
                return original(executor, *args, **kwargs)

        with ExitStack() as undo:
            undo.enter_context(patched(nn.Cell, "__call__", call_cell))
            undo.enter_context(patched(_JitExecutor, "__call__", call_jit))
            if apis:
                catalogue.add_functions(self._patches)
                catalogue.add_primitives(self._patches, self._primitives)
                undo.enter_context(self._patches.applied(observer))
            yield

    def is_module(self, value: Any) -> bool:
        return isinstance(value, nn.Cell)

    def children(self, module: Any) -> Iterable[tuple[str, Any]]:
        return cells.children(module)

    def parameters(self, module: Any) -> Mapping[str, Any]:
        return {name: value for name, value in cells.own_parameters(module).items() if cells.is_weight(name, value)}

    def buffers(self, module: Any) -> Mapping[str, Any]:
        frozen = {n: value for n, value in cells.own_parameters(module).items() if not cells.is_weight(n, value)}
        return frozen | cells.other_state(module)

    def settings(self, owner: Any) -> Mapping[str, Any]:
        return cells.optimizer_settings(owner) if isinstance(owner, cells.OPTIMIZERS) else cells.cell_settings(owner)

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
        }

    def devices(self) -> list[str]:
        target = ms.get_context("device_target")
        return ["cpu"] if target == "CPU" else ["cpu", "npu" if target == "Ascend" else target.lower()]
