"""The debugger for PyTorch."""

from msprobe_core.record.debugger import Debugger


class PrecisionDebugger(Debugger):
    framework = "pytorch"


module_dump = PrecisionDebugger.module_dump
module_dump_end = PrecisionDebugger.module_dump_end
