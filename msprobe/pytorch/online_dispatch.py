"""Absent: running each ATen call again on the CPU. See docs/online-check.md."""

from msprobe_core.errors import absent

PtdbgDispatch = absent("PtdbgDispatch")
