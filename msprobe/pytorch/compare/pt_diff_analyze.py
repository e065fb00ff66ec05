"""Where mindstudio-probe keeps `pt_diff_analyze`."""

from msprobe_core.workflow.peer_interface import pt_diff_analyze

__all__ = ["pt_diff_analyze"]
