"""The hook manager for PyTorch."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from types import MethodType
from typing import Any

import torch

from msprobe_core.record.backend import Api, HookManager, Observer
from msprobe_core.record.patching import patched
from msprobe_torch.autograd import TorchAutograd
from msprobe_torch.mode import ApiMode
from msprobe_torch.optimizers import OptimizerSteps
from msprobe_torch.tensors import TorchTensors


class TorchHooks(HookManager):
    framework = "pytorch"

    def __init__(self) -> None:
        self.tensors = TorchTensors()
        self.autograd = TorchAutograd()
        self._optimizer_steps = OptimizerSteps()
        self._apis: dict[Any, Api | None] = {}

    @contextmanager
    def observe(self, observer: Observer, apis: bool) -> Iterator[None]:
        def call_module(original: Callable[..., Any], module: Any, /, *args: Any, **kwargs: Any) -> Any:
            return observer.call_module(module, MethodType(original, module), args, kwargs)

        with ExitStack() as undo:
            undo.enter_context(patched(torch.nn.Module, "__call__", call_module))
            undo.enter_context(self._optimizer_steps.reported_to(observer))
            if apis:
                undo.enter_context(ApiMode(observer, self._apis))
            yield

    def is_module(self, value: Any) -> bool:
        return isinstance(value, torch.nn.Module)

    def children(self, module: Any) -> Iterable[tuple[str, Any]]:
        return module.named_children()

    def parameters(self, module: Any) -> Mapping[str, Any]:
        return {name: parameter for name, parameter in module._parameters.items() if parameter is not None}

    def buffers(self, module: Any) -> Mapping[str, Any]:
        return {name: buffer for name, buffer in module._buffers.items() if buffer is not None}

    def settings(self, owner: Any) -> Mapping[str, Any]:
        return owner.param_groups[0] if isinstance(owner, torch.optim.Optimizer) else vars(owner)

    def shield(self) -> AbstractContextManager[Any]:
        return torch._C.DisableTorchFunction()

    def library_paths(self) -> tuple[str, ...]:
        return str(Path(torch.__file__).parent), str(Path(__file__).parent)

    def rank(self) -> int:
        return torch.distributed.get_rank() if _is_distributed() else super().rank()

    def environment(self) -> dict[str, Any]:
        return {
            "version": str(torch.__version__),
            "device": self.devices()[-1],
            "threads": torch.get_num_threads(),
            "world_size": torch.distributed.get_world_size() if _is_distributed() else 1,
            "deterministic": torch.are_deterministic_algorithms_enabled(),
        }


def _is_distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()
