"""Where mindstudio-probe keeps `compare_distributed`."""

from msprobe_core.comparison.older import compare_distributed

__all__ = ["compare_distributed"]
