"""The training monitor for PyTorch."""

from msprobe_core.monitor.access import Framework
from msprobe_core.monitor.trainer import Monitor
from msprobe_torch.monitor.framework import TorchFramework


class TrainerMon(Monitor):
    def _create_framework(self) -> Framework:
        return TorchFramework()
