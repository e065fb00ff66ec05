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
        self._is_first_epoch = True

    def on_train_epoch_begin(self, run_context: Any) -> None:
        if self._is_first_epoch:
            self._is_first_epoch = False
            run = run_context.original_args()
            # MindSpore's own count goes on after a failure that it has repaired, and starts anew with `initial_epoch`.
            done = (run.cur_epoch_num - 1) * run.batch_num + (run.get("initial_step") or 0)
            PrecisionDebugger.set_init_step(run.cur_step_num or done)
