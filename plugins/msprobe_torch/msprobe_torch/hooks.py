"""The hook manager for PyTorch."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch.utils.data.dataloader import _BaseDataLoaderIter

from msprobe_core.quantisation.layers import Affine
from msprobe_core.record import dropout
from msprobe_core.record.backend import HookManager, Observer, Update
from msprobe_core.record.config import Config
from msprobe_core.record.patching import patched
from msprobe_torch import npu, seeding
from msprobe_torch.calls import collectives, compiled_regions
from msprobe_torch.calls.extensions import triton_file
from msprobe_torch.calls.interception import Interception
from msprobe_torch.calls.mode import FunctionCache, is_only_mode
from msprobe_torch.experiments.substitution import TorchExperiments
from msprobe_torch.reduced_floats import reduced_precision
from msprobe_torch.training.autograd import TorchAutograd
from msprobe_torch.training.optimizers import OptimizerSteps
from msprobe_torch.values import quantised
from msprobe_torch.values.tensors import TorchTensors


class TorchHooks(HookManager):
    framework = "pytorch"
    mixes_devices = True
    data_packages = ("torch.utils.data",)
    tensors: TorchTensors
    autograd: TorchAutograd

    def __init__(self) -> None:
        self.tensors = TorchTensors()
        self.autograd = TorchAutograd()
        self.experiments = TorchExperiments()
        self._functions = FunctionCache()
        self._optimizers = OptimizerSteps()

    @contextmanager
    def observe(self, observer: Observer, apis: bool) -> Iterator[None]:
        interception = Interception(observer, self._functions if apis else None, self._optimizers)
        with dropout.reported_to(observer), interception.installed():
            yield

    def is_module(self, value: Any) -> bool:
        return isinstance(value, torch.nn.Module)

    def children(self, module: Any) -> Iterable[tuple[str, Any]]:
        return module.named_children()

    def unwrap(self, module: Any) -> Any:
        return compiled_regions.uncompiled(module)

    def parameters(self, module: Any) -> Mapping[str, Any]:
        return {name: parameter for name, parameter in module._parameters.items() if parameter is not None}

    def buffers(self, module: Any) -> Mapping[str, Any]:
        return {name: buffer for name, buffer in module._buffers.items() if buffer is not None}

    def settings(self, owner: Any) -> Mapping[str, Any]:
        return owner.param_groups[0] if isinstance(owner, torch.optim.Optimizer) else vars(owner)

    def packs_weight(self, module: Any) -> bool:
        return quantised.packs_weight(module)

    def unpacked_weight(self, module: Any) -> Affine | None:
        return quantised.unpacked_weight(module)

    def replica(self, module: Any, example: Any) -> quantised.TorchReplica | None:
        # A sharded layer communicates, and the other ranks would not answer its copy.
        can_run = (collectives.world_size() or 1) == 1 and not example.is_quantized
        return quantised.TorchReplica(module, example) if can_run else None

    def pending_update(self, optimizer: Any) -> Update | None:
        return self._optimizers.pending_update(optimizer)

    def losses_reported_to(self, report: Callable[[Any], None]) -> AbstractContextManager[None]:
        def backward(original: Callable[..., Any], tensors: Any, *args: Any, **kwargs: Any) -> Any:
            loss = tensors[0] if isinstance(tensors, list | tuple) and tensors else tensors
            if isinstance(loss, torch.Tensor) and not compiled_regions.is_tracing():
                report(loss)
            return original(tensors, *args, **kwargs)

        return patched(torch.autograd, "backward", backward)

    def may_train(self) -> bool:
        return torch.is_grad_enabled()

    def is_on_host(self, tensor: Any) -> bool:
        return bool(tensor.is_cpu)

    def is_plain(self, module: Any) -> bool:
        if not type(module).__module__.startswith("torch.nn.modules.") or module._modules or "forward" in vars(module):
            return False
        return not _has_hooks(module) and is_only_mode()

    def is_tracing(self) -> bool:
        return compiled_regions.is_tracing()

    shield = torch._C.DisableTorchFunction

    def library_paths(self) -> tuple[str, ...]:
        files = torch.__file__, __file__, getattr(sys.modules.get("torch_npu"), "__file__", None), triton_file()
        return tuple(str(Path(file).parent) for file in files if file)

    def rank(self) -> int:
        return torch.distributed.get_rank() if collectives.world_size() else super().rank()

    def environment(self) -> dict[str, Any]:
        device = next(iter(self.tensors.devices_used), "cpu").partition(":")[0]
        environment = {
            "version": str(torch.__version__),
            "device": device,
            "threads": torch.get_num_threads(),
            "world_size": collectives.world_size() or int(os.environ.get("WORLD_SIZE") or 1),
            "deterministic": torch.are_deterministic_algorithms_enabled(),
            **reduced_precision(device),
        }
        return environment | ({"torch_npu": npu.version()} if npu.driver() else {})

    def random_functions(self) -> list[tuple[str, Any, Iterable[str]]]:
        return seeding.random_functions()

    def initial_seed(self) -> int:
        return torch.initial_seed()

    def devices(self) -> list[str]:
        is_found = {"cpu": True, "cuda": torch.cuda.is_available(), "npu": bool(npu.driver())}
        return [device for device in is_found if is_found[device]]

    def around_batches(self, around: Callable[..., Any]) -> AbstractContextManager[None]:
        return patched(_BaseDataLoaderIter, "__next__", around)

    @contextmanager
    def kernel_dump(self, config: Config, folder: Path) -> Iterator[None]:
        dump = npu.NpuKernelDump(config, folder, self)
        with self.observe(dump, apis=True):
            yield
        dump.finish()


def _has_hooks(module: Any) -> bool:
    every = torch.nn.modules.module
    own = module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks
    shared = every._global_forward_pre_hooks, every._global_forward_hooks
    return any((*own, *shared, every._global_backward_pre_hooks, every._global_backward_hooks))
