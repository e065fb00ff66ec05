"""Where mindstudio-probe keeps `TrainerMon`."""

from msprobe.pytorch import TrainerMon

__all__ = ["TrainerMon"]
