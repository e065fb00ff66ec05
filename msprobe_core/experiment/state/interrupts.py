"""Keep Ctrl-C from cutting short the code that changes a model or puts it back."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, TypeVar

T = TypeVar("T")


class Interrupts:
    def __init__(self, handler: Any) -> None:
        self._handler = handler
        self._is_allowed = False
        self._is_pending = False

    def allowing(self, action: Callable[..., T], *args: Any) -> T:
        """Run `action(*args)`, which Ctrl-C ends at once. A second one waits again."""
        try:
            self._is_allowed = True
            self.deliver()
            return action(*args)
        finally:
            self._is_allowed = False

    def receive(self, number: int, frame: FrameType | None) -> None:
        self._is_pending = True
        if self._is_allowed:
            self.deliver(frame)

    def deliver(self, frame: FrameType | None = None) -> None:
        if self._is_pending:
            was_allowed = self._is_allowed
            self._is_pending = self._is_allowed = False
            self._handler(signal.SIGINT, frame)
            self._is_allowed = was_allowed  # the program's handler has raised nothing


@contextmanager
def deferring_interrupts() -> Iterator[Interrupts]:
    """Ctrl-C takes effect when the block ends, or inside `allowing`."""
    handler = signal.getsignal(signal.SIGINT)
    interrupts = Interrupts(handler)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield interrupts
        return
    try:
        signal.signal(signal.SIGINT, interrupts.receive)
        yield interrupts
    finally:
        signal.signal(signal.SIGINT, handler)
        interrupts.deliver()
