"""Where mindstudio-probe keeps `MsprobeStep`."""

from msprobe.mindspore import MsprobeInitStep, MsprobeStep

__all__ = ["MsprobeInitStep", "MsprobeStep"]
