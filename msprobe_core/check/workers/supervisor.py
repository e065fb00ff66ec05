"""Start a worker process, send it requests, and restart it after a crash or a time-out."""

import json
import os
import selectors
import signal
import subprocess
import tempfile
import time
from collections.abc import Mapping
from concurrent.futures import CancelledError
from contextlib import suppress
from typing import Any

from msprobe_core.errors import MsprobeError

# The current folder may be a dump from anywhere, so nothing is imported from it.
_PROGRAM = "import sys; sys.path[:] = filter(None, sys.path); from msprobe_core.check.workers.child import main; main()"
_START_SECONDS = 600  # importing a framework and opening a device, on a loaded machine


class WorkerLost(Exception):
    """The worker crashed or hung. The message says which."""


class Worker:
    """Starts when first asked, and again after it is lost."""

    def __init__(self, python: str, setup: Mapping[str, Any], threads: int, advice: str = "") -> None:
        self.device = ""
        """Where it runs ops, once it has started."""
        self._python, self._setup, self._advice = python, setup, advice
        self._environment = {"OMP_NUM_THREADS": str(threads), "OPENBLAS_NUM_THREADS": "1", "GLOG_v": "3", **os.environ}
        self._process: subprocess.Popen[bytes] | None = None
        self._closed = False

    def start(self) -> None:
        if self._closed:
            raise CancelledError
        if self._process is not None:
            return
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        try:
            self._process = subprocess.Popen(
                [self._python, "-c", _PROGRAM],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._errors,
                env=self._environment,
                start_new_session=True,  # Ctrl-C is for the parent to handle
            )
            answer = self._exchange(self._setup, _START_SECONDS)
        except (OSError, WorkerLost) as error:
            answer = {"failure": f"{self._python}: {error}"}
        if "failure" in answer:
            self._stop()
            raise MsprobeError(
                f"Cannot start the process that runs ops. {answer['failure'].rstrip('.')}.{self._advice}"
            )
        self.device = answer["device"]

    def ask(self, request: Mapping[str, Any], seconds: float) -> dict[str, Any]:
        self.start()
        return self._exchange(request, seconds)

    def close(self) -> None:
        """Stop it, and do not restart it. A thread that waits for its answer gets CancelledError."""
        self._closed = True
        if (process := self._process) is not None:
            process.kill()
            process.wait()

    def _exchange(self, request: Mapping[str, Any], seconds: float) -> dict[str, Any]:
        process, deadline, answer = self._process, time.monotonic() + seconds, b""
        assert process is not None and process.stdin is not None and process.stdout is not None
        with suppress(BrokenPipeError):
            process.stdin.write(json.dumps(request).encode() + b"\n")
            process.stdin.flush()
        with selectors.DefaultSelector() as selector:
            selector.register(process.stdout, selectors.EVENT_READ)
            while not answer.endswith(b"\n"):
                if not selector.select(deadline - time.monotonic()):
                    self._stop()
                    raise WorkerLost(f"did not finish in {seconds:g} s")
                if not (part := os.read(process.stdout.fileno(), 1 << 16)):
                    raise CancelledError if self._closed else WorkerLost(self._describe_crash(process))
                answer += part
        return json.loads(answer)

    def _describe_crash(self, process: subprocess.Popen[bytes]) -> str:
        status = process.wait()
        self._errors.seek(max(self._errors.seek(0, os.SEEK_END) - 300, 0))
        last_line = self._errors.read().decode(errors="replace").strip().splitlines()[-1:]
        self._stop()
        cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        return f"crashed ({': '.join([str(cause), *last_line])})"

    def _stop(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            process.kill()
            with suppress(BrokenPipeError), process:  # closes its pipes and waits
                pass
        self._errors.close()
