"""Callbacks that drive a debugger from `Model.train`."""

from typing import Any

from mindspore.train import Callback

from msprobe_core.errors import MsprobeError
from msprobe_core.record.debugger import Debugger
from msprobe_mindspore.debugger import PrecisionDebugger


class MsprobeStep(Callback):
    """Records each step of training as a step of `debugger`."""

    def __init__(self, debugger: Debugger) -> None:
        super().__init__()
        if not isinstance(debugger, Debugger):
            raise MsprobeError(f"MsprobeStep takes a PrecisionDebugger, not {type(debugger).__name__}.")
        self.debugger = debugger

    def on_train_step_begin(self, run_context: Any) -> None:
        self.debugger.start()

    def on_train_step_end(self, run_context: Any) -> None:
        self.debugger.step()


class MsprobeInitStep(Callback):
    """Numbers the steps of a resumed run from where it resumes."""

    def on_train_begin(self, run_context: Any) -> None:
        run = run_context.original_args()
        PrecisionDebugger.set_init_step(run.cur_step_num)
