"""`debugger.config` and `debugger.service`, through which verl and slime steer mindstudio-probe's debugger."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from msprobe_core.errors import MsprobeError


@dataclass(slots=True)
class Settings:
    dump_path: str | os.PathLike[str]
    task: str
    level: str


class Service:
    def __init__(self, config: Settings, reset: Callable[[], None]) -> None:
        self.config = config
        """A `dump_path` that is assigned here holds from the next `start`."""
        self.current_iter = 0
        """The step of the latest `start`."""
        self.should_stop_service = False
        """Whether that was past the last selected step."""
        self._reset = reset

    def reset_status(self) -> None:
        """End the recording, and number calls from 0 again. The step stays the same."""
        self._reset()

    _reset_status = reset_status


def folder_of(service: Service) -> Path:
    given = service.config.dump_path
    if not isinstance(given, str | os.PathLike) or not os.fspath(given):
        raise MsprobeError(f"service.config.dump_path must be the path of a folder, not {given!r}.")
    return Path(given).expanduser().absolute()
