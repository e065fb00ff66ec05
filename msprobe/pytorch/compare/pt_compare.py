"""Where mindstudio-probe keeps `compare`, which its release 26 calls `pt_compare`."""

from msprobe_core.workflow.peer_interface import compare

pt_compare = compare

__all__ = ["compare", "pt_compare"]
