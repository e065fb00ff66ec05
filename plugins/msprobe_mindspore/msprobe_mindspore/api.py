"""What `msprobe.mindspore` exports for recording."""

from msprobe_mindspore.debugger import PrecisionDebugger

__all__ = ["PrecisionDebugger"]
