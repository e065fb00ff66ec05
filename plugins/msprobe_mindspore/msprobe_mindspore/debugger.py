"""The debugger for MindSpore and MindTorch."""

from msprobe_core.record.debugger import Debugger


class PrecisionDebugger(Debugger):
    framework = "mindspore"
