"""The debugger for PyTorch."""

from msprobe_core.record.debugger import Debugger


class PrecisionDebugger(Debugger):
    framework = "pytorch"
