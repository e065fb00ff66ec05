"""What `msprobe run` was asked for. It is handed on to each process that the program starts."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msprobe_core.record.config import Config


@dataclass(frozen=True)
class RunSettings:
    frameworks: list[str]
    options: dict[str, Any]
    """The debugger's arguments."""
    config: Config
    scratch: Path
    """A temporary folder that all processes of the run share."""
    seed: int | None = None
    dropout: bool = True
    child_rank: int | None = None
    """In a child process, its place among the children."""
    stop_file: Path | None = None
    """Once it exists, it holds the number of the last step that the program is to run."""

    def stops_before(self, step: int) -> bool:
        return self.stop_file is not None and self.stop_file.exists() and step > int(self.stop_file.read_text())

    @property
    def model_mark(self) -> Path:
        """A file that exists once any process has run a model."""
        return self.scratch / "model"

    def provisional_folder(self, framework: str) -> Path:
        return self.scratch / f"{'main' if self.child_rank is None else 'child'}-{os.getpid()}-{framework}"
