"""What a job tells its checker. Each message waits as a safetensors file in the inbox of its rank."""

import re
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from msprobe_core.check.calls.cases import RecordedCall
from msprobe_core.dump.names import parse_name
from msprobe_core.dump.parser import Parser
from msprobe_core.dump.records import Record

FILE_NAME = re.compile(r"[0-9]{14}-[0-9]{12}\.call")
"""The run, then the message's number in it: the order of the names is that of the messages."""
_MOST_FILES = 4096  # keeps a listing quick, however small the calls are


class Message(msgspec.Struct):
    kind: Literal["forward", "backward", "step", "end"]
    """After `step` and `end`, no earlier call gets a gradient any more."""
    run: Annotated[str, msgspec.Meta(pattern=r"\A[0-9]{14}\Z")]
    """When the job began, as `YYYYmmddHHMMSS`."""
    step: int = 0
    name: str = ""
    """The name of the forward record."""
    body: dict[str, Any] = {}
    awaits_backward: bool = False
    framework: str = "pytorch"
    environment: dict[str, Any] = {}

    @property
    def record(self) -> Record:
        return Parser().record(self.name, self.body)

    @property
    def call(self) -> str:
        """Its name in the result files. The counters in a record's name start again in each step."""
        name = self.name.removesuffix(".forward")
        return f"{name}@step{self.step}" if self.step else name

    def case(self, backward: list[Record], stores: list[str]) -> RecordedCall:
        name = parse_name(self.name)
        return RecordedCall(
            self.call, self.framework, name.prefix, name.op, self.record, backward, stores, self.environment
        )


class Unreachable(Exception):
    """The checker cannot be reached now."""


class Refused(Exception):
    """The checker will never take this message."""


def inbox(root: Path, rank: int) -> Path:
    return root / f"rank{rank}"


def waiting_files(folder: Path) -> list[Path]:
    """The messages in an inbox, in order and with no gap."""

    def names() -> Iterator[str]:
        return filter(FILE_NAME.fullmatch, (path.name for path in folder.iterdir()))

    # A listing may miss a file that appears meanwhile and yet show a later one; a second cannot miss it.
    last = max(names(), default="")
    return [folder / name for name in sorted(names()) if name <= last] if last else []


class Backlog:
    """The files that one writer has put in an inbox and that the checker has not yet taken."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._files: deque[tuple[Path, int]] = deque()
        self._bytes = 0

    def add(self, path: Path, size: int) -> None:
        self._files.append((path, size))
        self._bytes += size

    def is_full(self) -> bool:
        while self._files and not self._files[0][0].exists():
            self._bytes -= self._files.popleft()[1]
        return self._bytes >= self._limit or len(self._files) >= _MOST_FILES
