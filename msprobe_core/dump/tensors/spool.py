"""A thread that works behind the training thread, and the bounded memory in which its arrays wait."""

import threading
import time
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

import numpy as np

from msprobe_core.numerics.dtypes import Array

_HALF = 64 << 20  # bytes; training waits for the disk once that is more than this far behind
_ALIGNMENT = 64
_BATCH = 32  # jobs handed over at once, since waking the thread costs more than a small job
_LIGHT = 8 << 20  # bytes of a batch that is done at once: trading the interpreter with a thread would cost more
_SLOW = 0.05  # seconds for such a batch, ten times a local disk's: storage that far away is worth the thread

_Job = tuple[Callable[..., None], tuple[Any, ...]]


class Spool:
    """One half of the memory fills while the other empties. It is reused, since fresh pages cost more than the copy."""

    def __init__(self) -> None:
        self._memory: Array | None = None
        self._start = self._used = 0
        self._other_half_free: threading.Event | None = None
        self._batch: list[_Job] = []
        self._batches: SimpleQueue[list[_Job]] = SimpleQueue()
        self._thread: threading.Thread | None = None
        self._is_slow = False

    def has_room_for(self, array: Array) -> bool:
        return array.nbytes <= _HALF

    def copy(self, array: Array) -> Array:
        """A contiguous copy, valid for the jobs that are submitted before the next copy."""
        if not self.has_room_for(array):
            return array.copy()
        if self._memory is None:
            self._memory = np.empty(2 * _HALF, np.uint8)
        if self._used + array.nbytes > _HALF:
            self._change_halves()
        copy: Array = np.ndarray(array.shape, array.dtype, self._memory, self._start + self._used)
        self._used += array.nbytes + -array.nbytes % _ALIGNMENT
        np.copyto(copy, array)
        return copy

    def submit(self, job: Callable[..., None], *args: Any) -> None:
        """Jobs run in order, and must not raise."""
        self._batch.append((job, args))
        if len(self._batch) < _BATCH:
            return
        if self._thread is not None or self._is_slow or self._used > _LIGHT:
            self._hand_over()
        else:
            began = time.monotonic()
            self.drain()
            self._is_slow = time.monotonic() - began > _SLOW

    def drain(self) -> None:
        """Wait for every job. No thread is left, so the program may fork."""
        if self._thread is not None:
            self._batches.put([])
            self._thread.join()
        batch, self._batch, self._thread, self._used, self._is_slow = self._batch, [], None, 0, False
        _run(batch)

    def _change_halves(self) -> None:
        other_half_free, self._other_half_free = self._other_half_free, threading.Event()
        self._batch.append((self._other_half_free.set, ()))
        self._hand_over()
        if other_half_free is not None:
            other_half_free.wait()
        self._start, self._used = _HALF - self._start, 0

    def _hand_over(self) -> None:
        if self._thread is None:
            thread = threading.Thread(target=self._work, name="msprobe-writer", daemon=True)
            thread.start()
            self._thread = thread
        batch, self._batch = self._batch, []
        self._batches.put(batch)

    def _work(self) -> None:
        while batch := self._batches.get():
            _run(batch)


def _run(batch: list[_Job]) -> None:
    for job, args in batch:
        job(*args)
