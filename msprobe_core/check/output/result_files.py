"""The result and details files of a check. A check resumes from them."""

import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import xxhash

from msprobe_core.check.criteria.metrics import COLUMNS
from msprobe_core.check.criteria.verdicts import CallVerdict, CheckFinding
from msprobe_core.errors import MsprobeError
from msprobe_core.io.atomic import write_file
from msprobe_core.io.cells import as_text, from_text
from msprobe_core.io.tables import format_rows, parse_table, write_table
from msprobe_core.io.text import read_text

RESULT_STEM = "accuracy_checking_result_"
RESULT_COLUMNS = ("API name", "Forward Test Success", "Backward Test Success", "Message")
_MINDSPORE_COLUMNS = {"cosine": "Cosine", "max_error": "MaxAbsErr", "max_relative": "MaxRelativeErr"}


class ResultRow(NamedTuple):
    forward: str
    backward: str
    message: str


def timestamp() -> str:
    return time.strftime("%Y%m%d%H%M%S")


def new_result_path(folder: Path, stem: str = RESULT_STEM) -> Path:
    """Makes the file, so that a check that begins in the same second takes another name."""
    folder.mkdir(parents=True, exist_ok=True)
    while True:
        path = folder / f"{stem}{timestamp()}.csv"
        with suppress(FileExistsError):
            path.touch(exist_ok=False)
            return path
        time.sleep(0.2)


def tie_to_dump(result: Path, dump_file: Path) -> None:
    """Note which dump a result file is of. Another run of the same program has calls of the same names."""
    note = result.with_name(f".checked_{result.stem.removeprefix(RESULT_STEM)}")
    if not dump_file.is_file():  # a step that was killed has only its journal
        return
    digest = xxhash.xxh3_128_hexdigest(dump_file.read_bytes())
    if not note.exists():
        write_file(note, digest)
    elif read_text(note) != digest:
        raise MsprobeError(f"{result} is from another dump than {dump_file}. Start a new check.")


def details_path(result: Path) -> Path:
    return result.with_name(result.name.replace("_result_", "_details_", 1))


class ResultFiles:
    """A call's details are written before its result, so a result shows that all of the call is there."""

    def __init__(self, path: Path, framework: str) -> None:
        if not path.name.startswith(RESULT_STEM):
            raise MsprobeError(f"{path} is not a result file. Give the {RESULT_STEM}*.csv of a check, under that name.")
        self.path = path
        self._columns = COLUMNS if framework == "pytorch" else _MINDSPORE_COLUMNS
        tested = "DEVICE Dtype" if framework == "pytorch" else "Tested Dtype"
        header = ("API Name", "Bench Dtype", tested, "Shape", *self._columns.values(), "Status", "Message")
        results = _complete_rows(path, RESULT_COLUMNS)
        self.rows = {
            from_text(name): ResultRow(forward, backward, from_text(why)) for name, forward, backward, why in results
        }
        details = _complete_rows(details_path(path), header) if self.rows else []
        write_table(details_path(path), header, [row for row in details if call_of(from_text(row[0])) in self.rows])
        write_table(path, RESULT_COLUMNS, results)

    def add(self, name: str, verdict: CallVerdict) -> None:
        _append(details_path(self.path), [self._details(name, finding) for finding in verdict.findings])
        self.rows[name] = ResultRow(verdict.forward, verdict.backward, " ".join(verdict.message.split()))
        _append(self.path, [[as_text(cell) for cell in (name, *self.rows[name])]])

    def _details(self, name: str, finding: CheckFinding) -> list[str]:
        dtypes = [f"torch.{dtype}" if dtype else " " for dtype in (finding.reference_dtype, finding.dtype)]
        numbers = [number_cell(finding.metrics.get(key)) for key in self._columns]
        row = as_text(f"{name}.{finding.phase}.output.{finding.index}")
        return [row, *dtypes, str(tuple(finding.shape)), *numbers, finding.status, as_text(finding.message)]


def call_of(row: str) -> str:
    """The call of a row of details, such as `Torch.add.0.forward.output.0`."""
    return row.rsplit(".", 3)[0]


def number_cell(value: float | None) -> str:
    """With 14 decimals as in mindstudio-probe, unless those would lose the digits of a small error."""
    if value is None:
        return " "
    return f"{value:.14e}" if 0 < abs(value) < 1e-6 else f"{value:.14f}"


def _append(path: Path, rows: list[list[str]]) -> None:
    with path.open("ab", buffering=0) as file:  # one write, so that a signal cannot split a row
        file.write(format_rows(rows, "\r\n").encode(errors="replace"))


def _complete_rows(path: Path, header: Sequence[str]) -> list[list[str]]:
    if not path.exists() or not path.stat().st_size:
        return []
    text = read_text(path)
    found, *rows = parse_table(text, header[0], path) or [[]]
    if found[: len(header)] != [title.lower() for title in header]:
        raise MsprobeError(f"{path} does not have the columns of a check of this dump. Start a new check.")
    whole = rows if text.endswith("\n") else rows[:-1]
    padded = ([*row, *[""] * len(header)][: len(header)] for row in whole)
    return [[*(cell or " " for cell in cells), message] for *cells, message in padded]
