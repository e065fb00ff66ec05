"""Run tasks on this machine's cores, each in a forked process of its own.

A fork needs no imports and no guard in the user's script, hands all of a task's memory back at its end, and lets one
task die without the others.
"""

import gc
import multiprocessing
import os
import signal
import sys
import traceback
from collections.abc import Callable, Generator, Sequence
from multiprocessing.connection import Connection, wait
from typing import Any, Generic, TypeVar

from msprobe_core.errors import MsprobeError

Result = TypeVar("Result")
Outcomes = Generator[tuple[int, Result | MsprobeError], None, None]
"""In the order of their ends: each task's position, and its result or the bad input that it met."""


def usable_cores() -> int:
    """1 where forking is not safe or not allowed."""
    if sys.platform != "linux" or multiprocessing.current_process().daemon:
        return 1
    return len(os.sched_getaffinity(0))


def attempt(task: Callable[[], Result]) -> Result | MsprobeError:
    try:
        return task()
    except MsprobeError as error:
        return error


def run_tasks(tasks: Sequence[Callable[[], Result]], workers: int) -> Outcomes[Result]:
    if min(workers, len(tasks)) == 1:
        for position, task in enumerate(tasks):
            if position and not gc.isenabled():
                gc.collect(0)  # all that the last task left
            yield position, attempt(task)
        return
    waiting = list(enumerate(tasks))[::-1]
    running: dict[Any, tuple[int, _Child[Result]]] = {}
    try:
        while waiting or running:
            while waiting and len(running) < workers:
                position, task = waiting.pop()
                child = _Child(task)
                running[child.pipe] = position, child
            for pipe in wait(list(running)):
                position, child = running[pipe]
                outcome = child.outcome()
                running.pop(pipe)[1].close()
                yield position, outcome
    finally:
        for _, child in running.values():
            child.close()


class _Child(Generic[Result]):
    def __init__(self, task: Callable[[], Result]) -> None:
        context = multiprocessing.get_context("fork")
        self.pipe, end = context.Pipe(duplex=False)
        self._process = context.Process(target=self._serve, args=(task, end), daemon=True)
        # The child inherits the mask: Ctrl-C reaches only this process, which then ends it.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        try:
            self._process.start()
            end.close()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def _serve(self, task: Callable[[], Result], end: Connection) -> None:
        self.pipe.close()
        try:
            end.send((attempt(task), None))
        except (BrokenPipeError, EOFError):  # the parent is gone
            pass
        except Exception as error:
            end.send((None, error if isinstance(error, OSError) else RuntimeError(traceback.format_exc())))

    def outcome(self) -> Result | MsprobeError:
        try:
            outcome, failure = self.pipe.recv()
        except (EOFError, OSError):
            self._process.join()
            status = self._process.exitcode
            return MsprobeError(f"Its process died (status {status}), perhaps for lack of memory. Try fewer --workers.")
        if failure is not None:
            raise failure
        return outcome

    def close(self) -> None:
        self._process.kill()
        self._process.join()
        self.pipe.close()
