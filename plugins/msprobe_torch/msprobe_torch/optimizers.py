"""Report the steps of optimizers, through PyTorch's global step hooks."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any, NamedTuple

from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from msprobe_core.record.backend import Observer
from msprobe_torch.compiled import is_tracing


class _Step(NamedTuple):
    optimizer: Any
    frame: FrameType
    reports: ExitStack


class OptimizerSteps:
    """One pair of hooks serves all observers, so that one may leave while PyTorch is iterating over its hooks."""

    def __init__(self) -> None:
        self._observers: list[Observer] = []
        self._hooks = ExitStack()
        self.open_steps: list[_Step] = []

    @contextmanager
    def reported_to(self, observer: Observer) -> Iterator[None]:
        if not self._observers:
            self._hooks.enter_context(register_optimizer_step_pre_hook(self._before))
            self._hooks.enter_context(register_optimizer_step_post_hook(self._after))
        self._observers.append(observer)
        for step in self.open_steps:  # recording has begun in the step's closure
            step.reports.enter_context(observer.optimizer_step(step.optimizer))
        try:
            yield
        finally:
            self._observers.remove(observer)
            if not self._observers:
                self._hooks.close()
                while self.open_steps:
                    self.open_steps.pop().reports.close()

    def end_failed_steps(self) -> None:
        """No hook runs after a step that raised. Its frame is then no longer running."""
        while self.open_steps and not _is_running(self.open_steps[-1].frame):
            self.open_steps.pop().reports.close()

    def _before(self, optimizer: Any, *_: Any) -> None:
        if is_tracing():
            return
        self.end_failed_steps()
        step = _Step(optimizer, sys._getframe(1), ExitStack())
        self.open_steps.append(step)
        for observer in self._observers:
            step.reports.enter_context(observer.optimizer_step(optimizer))

    def _after(self, *_: Any) -> None:
        if not is_tracing() and self.open_steps:
            self.end_failed_steps()
            self.open_steps.pop().reports.close()


def _is_running(wanted: FrameType) -> bool:
    for frame in sys._current_frames().values():
        current: FrameType | None = frame
        while current is not None:
            if current is wanted:
                return True
            current = current.f_back
    return False
