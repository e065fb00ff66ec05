"""Where mindstudio-probe keeps `pt_diff_analyze`."""

from msprobe_core.comparison.older import pt_diff_analyze

__all__ = ["pt_diff_analyze"]
