"""The training monitor for MindSpore and MindTorch."""

from msprobe_core.monitor.access import Framework
from msprobe_core.monitor.trainer import Monitor
from msprobe_mindspore.monitor.framework import MindSporeFramework


class TrainerMon(Monitor):
    def _create_framework(self) -> Framework:
        return MindSporeFramework()
