"""What `msprobe.pytorch` exports for recording."""

from msprobe_torch.debugger import PrecisionDebugger

__all__ = ["PrecisionDebugger"]
