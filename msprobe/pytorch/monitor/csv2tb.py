"""Where mindstudio-probe keeps `csv2tensorboard_by_step`."""

from msprobe_core.monitor.output.convert import csv2tensorboard_by_step

__all__ = ["csv2tensorboard_by_step"]
