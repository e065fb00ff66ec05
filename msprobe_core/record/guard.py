"""Keep msprobe's own work on tensors out of the program's sight, and its failures out of the program."""

import logging
import threading
from collections.abc import Callable
from typing import Any

from msprobe_core.record.backend import HookManager

log = logging.getLogger("msprobe")


class _ThreadFlag(threading.local):
    busy = False
    """Set while msprobe works or a recorded API runs: calls made meanwhile are not recorded."""


class Guard:
    def __init__(self, hooks: HookManager, on_failure: Callable[[Exception], None], active: bool = False) -> None:
        self.active = active
        """While false, `run` does nothing: hooks on a graph may outlive the step that set them."""
        self.thread = _ThreadFlag()
        self._shield, self._on_failure = hooks.shield, on_failure

    def run(self, action: Callable[..., Any], *args: Any) -> Any:
        """The result of `action(*args)`, or None if it fails."""
        if not self.active:
            return None
        thread = self.thread
        busy, thread.busy = thread.busy, True
        try:
            with self._shield():
                return action(*args)
        except Exception as error:
            self._on_failure(error)
            log.debug("msprobe: the failure in full", exc_info=error)
            return None
        finally:
            thread.busy = busy


class WarnOnce(set[str]):
    """Logs the first message of each kind, and holds the kinds so far."""

    def __call__(self, kind: str, message: str) -> None:
        if kind not in self:
            self.add(kind)
            log.warning("msprobe: %s", message)
