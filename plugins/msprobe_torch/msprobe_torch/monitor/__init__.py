"""The training monitor for PyTorch."""

from msprobe_core.monitor.trainer import Monitor


class TrainerMon(Monitor):
    framework = "pytorch"
