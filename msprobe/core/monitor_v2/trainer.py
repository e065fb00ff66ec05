"""Where mindstudio-probe keeps `TrainerMonitorV2`, which serves either framework."""

from msprobe_core.errors import needs_backend
from msprobe_core.monitor.access import Framework
from msprobe_core.monitor.v2.trainer import MonitorV2
from msprobe_core.record.detection import is_mindtorch


class TrainerMonitorV2(MonitorV2):
    def _create_framework(self, name: str) -> Framework:
        if name == "mindspore" or is_mindtorch():
            with needs_backend("msprobe-mindspore", "msprobe_mindspore", "mindspore"):
                from msprobe_mindspore.monitor.framework import MindSporeFramework
            return MindSporeFramework()
        with needs_backend("msprobe-torch", "msprobe_torch", "torch"):
            from msprobe_torch.monitor.framework import TorchFramework
        return TorchFramework()
