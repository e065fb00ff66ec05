"""What `msprobe.mindspore` exports for recording, and `msprobe.pytorch` under MindTorch."""

from msprobe_mindspore.callbacks import MsprobeInitStep, MsprobeStep
from msprobe_mindspore.debugger import PrecisionDebugger, module_dump, module_dump_end
from msprobe_mindspore.saving import save, save_grad, step
from msprobe_mindspore.seeding import seed_all

__all__ = [
    "MsprobeInitStep",
    "MsprobeStep",
    "PrecisionDebugger",
    "module_dump",
    "module_dump_end",
    "save",
    "save_grad",
    "seed_all",
    "step",
]
