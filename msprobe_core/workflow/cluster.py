"""Run tasks on a Dask cluster that sees the same storage. The scheduler gives a lost worker's tasks to the others."""

import logging
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msprobe_core
from msprobe_core.errors import MsprobeError
from msprobe_core.workflow.processes import Outcomes, Result, attempt

_CONNECT_TIMEOUT = 5  # seconds for the scheduler to answer, and for a first worker to join
_RESTART_TIMEOUT = 60  # seconds for a lost worker to be restarted, when it was the last


class Cluster:
    def __init__(self, client: Any, address: str) -> None:
        self._client, self._address = client, address

    def run_tasks(self, tasks: Sequence[Callable[[], Result]]) -> Outcomes[Result]:
        from distributed import KilledWorker, as_completed

        futures = {self._client.submit(attempt, task, pure=False): place for place, task in enumerate(tasks)}
        finished = as_completed(futures, loop=self._client.loop)
        last_news = time.monotonic()
        while futures:
            for future in finished.next_batch(block=False):
                if future.cancelled():
                    raise MsprobeError(f"The scheduler at {self._address} is gone. Start it again, and compare again.")
                try:
                    outcome = future.result()
                except KilledWorker:
                    outcome = MsprobeError("Every worker that tried it died, perhaps for lack of memory.")
                yield futures.pop(future), outcome
                last_news = time.monotonic()
            if time.monotonic() - last_news > _CONNECT_TIMEOUT:
                self._await_workers(_RESTART_TIMEOUT)
                last_news = time.monotonic()
            time.sleep(0.02)

    def check(self, readable: Sequence[Path], writable: Path | None) -> None:
        """Fail now if any worker cannot do the work."""
        self._await_workers(_CONNECT_TIMEOUT)
        answers = self._client.run(_worker_problem, readable, writable, msprobe_core.__version__, on_error="return")
        for worker, answer in answers.items():
            if isinstance(answer, Exception):
                answer = f"cannot run msprobe ({answer}). Install msprobe-core there"
            if answer:
                raise MsprobeError(f"The Dask worker at {worker} {answer}.")

    def _await_workers(self, seconds: int) -> None:
        deadline = time.monotonic() + seconds
        while not self._has_workers():
            if time.monotonic() > deadline:
                raise MsprobeError(f"The scheduler has no workers. Start some with `dask worker {self._address}`.")
            time.sleep(0.2)

    def _has_workers(self) -> bool:
        try:
            return bool(self._client.nthreads())
        except (OSError, AttributeError, RuntimeError):  # a client that has lost its scheduler fails in several ways
            raise MsprobeError(f"The scheduler at {self._address} is gone. Start it, and compare again.") from None


@contextmanager
def connect(address: str) -> Iterator[Cluster]:
    try:
        from distributed import Client
    except ImportError:
        raise MsprobeError('--scheduler needs Dask. Install it with: pip install "dask[distributed]"') from None
    log = logging.getLogger("distributed.client")
    level = log.level
    log.setLevel(logging.CRITICAL)  # a lost worker is expected, and a failure is reported once, by us
    try:
        try:
            client = Client(address, timeout=_CONNECT_TIMEOUT, set_as_default=False)
        except (OSError, ValueError) as error:
            raise MsprobeError(
                f"No Dask scheduler answers at {address} ({error}). Start one with `dask scheduler`, or leave out"
                " --scheduler to compare on this machine."
            ) from None
        try:
            yield Cluster(client, address)
        finally:
            client.close()
    finally:
        log.setLevel(level)


def _worker_problem(readable: Sequence[Path], writable: Path | None, version: str) -> str:
    """Why the worker that runs this cannot take part; empty if it can."""
    if msprobe_core.__version__ != version:
        return f"has msprobe {msprobe_core.__version__}, and this is {version}. Install the same release there"
    for path in readable:
        if not os.access(path, os.R_OK):
            return f"cannot see {path}. Put the dumps on storage that all workers mount at the same path"
    if writable is not None and not os.access(writable, os.W_OK):
        return f"cannot write to {writable.parent}. Choose an output folder that all workers mount at the same path"
    return ""
