"""Where mindstudio-probe keeps `MsprobeStep` and `seed_all`."""

from msprobe.mindspore import MsprobeInitStep, MsprobeStep, seed_all

__all__ = ["MsprobeInitStep", "MsprobeStep", "seed_all"]
