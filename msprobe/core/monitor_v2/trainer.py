"""Where mindstudio-probe keeps `TrainerMonitorV2`, which serves either framework."""

from importlib import import_module

from msprobe_core.errors import needs_backend
from msprobe_core.monitor.v2.trainer import MonitorV2
from msprobe_core.record.detection import is_mindtorch


class TrainerMonitorV2(MonitorV2):
    def _backend_for(self, name: str) -> str:
        if name in ("mindspore", "ms") or is_mindtorch():
            with needs_backend("msprobe-mindspore", "msprobe_mindspore", "mindspore"):
                import_module("msprobe_mindspore.hooks")
            return "mindtorch" if is_mindtorch() else "mindspore"
        with needs_backend("msprobe-torch", "msprobe_torch", "torch"):
            import_module("msprobe_torch.hooks")
        return "pytorch"
