"""Where mindstudio-probe keeps `compare_distributed`."""

from msprobe_core.workflow.peer_interface import compare_distributed

__all__ = ["compare_distributed"]
