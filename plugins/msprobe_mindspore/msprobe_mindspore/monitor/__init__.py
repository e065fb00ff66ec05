"""The training monitor for MindSpore and MindTorch."""

from msprobe_core.monitor.trainer import Monitor
from msprobe_core.record.detection import is_mindtorch


class TrainerMon(Monitor):
    @property
    def framework(self) -> str:  # type: ignore[override]
        return "mindtorch" if is_mindtorch() else "mindspore"
