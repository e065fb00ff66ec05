"""On an accelerator a backward pass runs on the framework's own threads, while the thread that asked for it waits.

The calls made there, such as recomputations, lie inside the calls that are open on the waiting thread.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from threading import get_ident
from types import FrameType

from msprobe_core.record.calls.forward_records import OpenCall
from msprobe_core.record.calls.stacks import Stack, Stacks
from msprobe_core.record.step import StepRecording


@dataclass(eq=False)
class _WaitingThread:
    ident: int
    calls: list[OpenCall]
    stack: Stack | None
    workers: dict[int, list[OpenCall]] = field(default_factory=dict)
    """The open calls of each thread that has taken these over."""


class BackwardThreads:
    def __init__(self, recording: StepRecording, stacks: Stacks | None) -> None:
        self._recording, self._stacks = recording, stacks
        self._waiting: list[_WaitingThread] = []

    @contextmanager
    def waited_for(self, frame: FrameType) -> Iterator[None]:
        stack = None if self._stacks is None else self._recording.guarded(self._stacks.capture, frame, None, None)
        waiting = _WaitingThread(get_ident(), list(self._recording.thread.calls), stack)
        self._waiting.append(waiting)
        try:
            yield
        finally:
            self._waiting.remove(waiting)
            for worker, calls in waiting.workers.items():
                calls.clear()
                if self._stacks is not None:
                    self._stacks.waiting.pop(worker, None)

    def open_calls(self) -> list[OpenCall]:
        """Those of this thread, outermost first. A thread of a backward pass begins with those of the waiting one."""
        calls = self._recording.thread.calls
        if calls or not self._waiting:
            return calls
        worker, autograd = get_ident(), self._recording.hooks.autograd
        passes = self._waiting[:]  # another thread may end its own meanwhile
        is_known = any(worker == waiting.ident or worker in waiting.workers for waiting in passes)
        if passes and not is_known and autograd is not None and autograd.in_backward():
            waiting = passes[-1]
            waiting.workers[worker] = calls
            calls += waiting.calls
            if self._stacks is not None and waiting.stack is not None:
                self._stacks.waiting[worker] = waiting.stack
        return calls
