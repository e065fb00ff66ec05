"""The hook manager for MindTorch. Its tensors and gradients are MindSpore's; its modules and names are PyTorch's."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from importlib import import_module
from pathlib import Path
from types import MethodType
from typing import Any

import msadapter

from msprobe_core.dump.entries import Entry
from msprobe_core.record import dropout
from msprobe_core.record.backend import Observer, PreHookedCall, Update, Weight, WeightGroup
from msprobe_core.record.patching import patched, subclasses
from msprobe_mindspore.autograd import MindSporeAutograd
from msprobe_mindspore.experiments import MindTorchExperiments
from msprobe_mindspore.hooks import RuntimeHooks
from msprobe_mindspore.internals import await_graph, dispatching_inline
from msprobe_mindspore.mindtorch.apis import add_functions
from msprobe_mindspore.tensors import MindSporeTensors


class MindTorchTensors(MindSporeTensors):
    def describe(self, tensor: Any) -> Entry:
        await_graph(tensor)
        return {**super().describe(tensor), "requires_grad": tensor.requires_grad}

    def describe_other(self, value: Any) -> Entry | None:
        if isinstance(value, msadapter.Size):
            return {"type": "torch.Size", "value": list(value)}
        return super().describe_other(value)


class MindTorchAutograd(MindSporeAutograd):
    def held_gradient(self, parameter: Any, gradient: Any) -> Any | None:
        held = parameter.grad
        return held if held is not None and (held.shape, held.dtype) == (gradient.shape, gradient.dtype) else None


class MindTorchHooks(RuntimeHooks):
    framework = "mindtorch"
    data_packages = ("msadapter.utils.data",)

    def __init__(self) -> None:
        super().__init__()
        self.tensors = MindTorchTensors()
        self.autograd = self.autograd and MindTorchAutograd()
        self.experiments = MindTorchExperiments()

    @contextmanager
    def observe(self, observer: Observer, apis: bool) -> Iterator[None]:
        def call_module(original: Callable[..., Any], module: Any, /, *args: Any, **kwargs: Any) -> Any:
            call: Callable[..., Any] = MethodType(original, module)
            if module._forward_pre_hooks:
                call = PreHookedCall(call, module.register_forward_pre_hook)
            return observer.call_module(module, call, args, kwargs)

        def step(original: Callable[..., Any], optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
            with observer.optimizer_step(optimizer):
                return original(optimizer, *args, **kwargs)

        def scale(original: Callable[..., Any], scaler: Any, /, *args: Any, **kwargs: Any) -> Any:
            scaled = original(scaler, *args, **kwargs)
            if scaler._scale is not None:
                observer.loss_scaled(scaler._scale)
            return scaled

        with ExitStack() as undo:
            undo.enter_context(dropout.reported_to(observer))
            undo.enter_context(patched(import_module("msadapter.amp.grad_scaler").GradScaler, "scale", scale))
            undo.enter_context(patched(msadapter.nn.Module, "__call__", call_module))
            for kind in subclasses(msadapter.optim.Optimizer):  # their step hooks register, and never fire
                if "step" in vars(kind):
                    undo.enter_context(patched(kind, "step", step))
            if apis:
                add_functions(self.patches)
                undo.enter_context(dispatching_inline())
                undo.enter_context(self.patches.applied(observer))
            yield

    def is_module(self, value: Any) -> bool:
        return isinstance(value, msadapter.nn.Module)

    def children(self, module: Any) -> Iterable[tuple[str, Any]]:
        return module.named_children()

    def parameters(self, module: Any) -> Mapping[str, Any]:
        return dict(module.named_parameters(recurse=False))

    def buffers(self, module: Any) -> Mapping[str, Any]:
        return dict(module.named_buffers(recurse=False))

    def settings(self, owner: Any) -> Mapping[str, Any]:
        return owner.param_groups[0] if isinstance(owner, msadapter.optim.Optimizer) else vars(owner)

    def pending_update(self, optimizer: Any) -> Update | None:
        groups = optimizer.param_groups
        return Update([WeightGroup(group, [Weight(p, p.grad, p) for p in group["params"]]) for group in groups])

    def around_batches(self, around: Callable[..., Any]) -> AbstractContextManager[None]:
        return patched(import_module("msadapter.utils.data.dataloader")._BaseDataLoaderIter, "__next__", around)

    def library_paths(self) -> tuple[str, ...]:
        return *super().library_paths(), str(Path(msadapter.__file__).parent)
