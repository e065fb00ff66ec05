"""Tell a run that was killed between two steps from one that has ended.

While selected steps are still to come, the folder of the latest one holds a file with the selection. The orderly end of
the run removes it.
"""

from contextlib import suppress
from pathlib import Path

_FILE = ".unfinished"


class UnfinishedMark:
    """One rank's mark, which moves on from step to step."""

    def __init__(self) -> None:
        self._file: Path | None = None

    def move_to(self, folder: Path, steps: str) -> None:
        earlier, self._file = self._file, folder / _FILE
        with suppress(OSError):  # the recording reports a folder that cannot be written
            self._file.write_text(steps)
            if earlier not in (None, self._file):
                earlier.unlink()

    def remove(self) -> None:
        if self._file is not None:
            with suppress(OSError):
                self._file.unlink()
        self._file = None


def steps_to_record(folder: Path) -> str:
    """The selection of a run that has neither ended nor gone on from the step in `folder`; else empty."""
    try:
        return (folder / _FILE).read_text(errors="replace")
    except OSError:
        return ""
