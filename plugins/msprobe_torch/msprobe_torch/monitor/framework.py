"""What the monitor needs of PyTorch beyond its hook manager."""

from collections.abc import Hashable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from msprobe_core.monitor.access import Framework, OptimizerAccess
from msprobe_core.record.backend import HookManager
from msprobe_torch.monitor import buffers
from msprobe_torch.monitor.deepspeed import CopyAccess, FragmentAccess, Stage3Access
from msprobe_torch.monitor.megatron import MegatronAccess
from msprobe_torch.monitor.optimizers import TorchAccess


class TorchFramework(Framework):
    math = torch

    def optimizer(self, optimizer: Any, hooks: HookManager) -> OptimizerAccess | None:
        # By name, so that neither package is imported, and their forks are recognised too.
        names = {base.__name__ for base in type(optimizer).__mro__}
        for access in (MegatronAccess, CopyAccess, FragmentAccess, Stage3Access):
            if names & access.CLASSES:
                return access(optimizer)
        if isinstance(optimizer, torch.optim.Optimizer):  # the wrappers of Accelerate and Lightning pass for one
            inner = vars(optimizer).get("optimizer") or vars(optimizer).get("_optimizer")
            return self.optimizer(inner, hooks) or TorchAccess(optimizer)
        return TorchAccess(optimizer) if TorchAccess.fits(optimizer) else None

    def local(self, tensor: Any) -> Any:
        return buffers.local(tensor)

    def floats(self, tensor: Any) -> Any:
        tensor = buffers.local(tensor).detach().to_dense()
        return tensor if tensor.dtype == torch.float64 or tensor.is_complex() else tensor.float()

    def ranks(self, group: Any) -> list[int]:
        return torch.distributed.get_process_group_ranks(group)

    def replica_group(self, model: Any) -> Any | None:
        return model.process_group if isinstance(model, torch.nn.parallel.DistributedDataParallel) else None

    def memory(self, parameter: Any) -> Hashable:
        has_memory = type(parameter) is torch.nn.Parameter and not parameter.is_sparse and parameter.data_ptr()
        return (parameter.data_ptr(), parameter.shape, parameter.stride()) if has_memory else id(parameter)

    def full_precision(self, tensor: Any) -> AbstractContextManager[Any]:
        device = tensor.device.type
        mixed = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
        return torch.autocast(device, enabled=False) if mixed else nullcontext()
