"""What the monitor needs of MindSpore and MindTorch beyond their hook managers."""

from typing import Any

import mindspore as ms
from mindspore import ops

from msprobe_core.monitor.access import Framework, OptimizerAccess
from msprobe_core.record.backend import HookManager
from msprobe_core.record.detection import is_mindtorch
from msprobe_mindspore import collectives
from msprobe_mindspore.internals import executor
from msprobe_mindspore.monitor.optimizers import CellAccess, MindTorchAccess
from msprobe_mindspore.optimizers import OPTIMIZERS


class MindSporeFramework(Framework):
    math = ops

    def optimizer(self, optimizer: Any, hooks: HookManager) -> OptimizerAccess | None:
        if isinstance(optimizer, OPTIMIZERS):
            return CellAccess(optimizer, hooks)
        return MindTorchAccess(optimizer, hooks) if MindTorchAccess.fits(optimizer) else None

    def floats(self, tensor: Any) -> Any:
        with ms._no_grad():
            return ops.stop_gradient(tensor if tensor.dtype == ms.float64 else ops.cast(tensor, ms.float32))

    def ranks(self, group: Any) -> list[int]:
        """MindSpore's group is a name, and MindTorch's is an object that has one."""
        return collectives.group_ranks(getattr(group, "name", group))

    def is_training(self, module: Any) -> bool:
        """A new Cell is in evaluation mode, and many scripts train it so."""
        return bool(module.training or (not is_mindtorch() and executor.requires_grad()))
