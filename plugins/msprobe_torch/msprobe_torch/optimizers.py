"""Report the steps of optimizers, through PyTorch's global step hooks."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from msprobe_core.record.backend import Observer


class OptimizerSteps:
    """One pair of hooks serves all observers, so that one may leave while PyTorch is iterating over its hooks."""

    def __init__(self) -> None:
        self._observers: list[Observer] = []
        self._hooks = ExitStack()
        self._open: list[tuple[int, ExitStack]] = []
        """The steps that have begun, each with the id of the frame that runs it."""

    @contextmanager
    def reported_to(self, observer: Observer) -> Iterator[None]:
        if not self._observers:
            self._hooks.enter_context(register_optimizer_step_pre_hook(self._before))
            self._hooks.enter_context(register_optimizer_step_post_hook(self._after))
        self._observers.append(observer)
        try:
            yield
        finally:
            self._observers.remove(observer)
            if not self._observers:
                self._hooks.close()
                self._open.clear()

    def _before(self, optimizer: Any, *_: Any) -> None:
        step = ExitStack()
        self._open.append((id(sys._getframe(1)), step))
        for observer in self._observers:
            step.enter_context(observer.optimizer_step(optimizer))

    def _after(self, *_: Any) -> None:
        if self._open:
            self._open.pop()[1].close()
