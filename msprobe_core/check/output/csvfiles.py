"""The CSV files of a check, as spreadsheets read and save them."""

import csv
import io
from collections.abc import Iterable, Sequence
from pathlib import Path

from msprobe_core.errors import MsprobeError
from msprobe_core.io.text import replacing


def number_cell(value: float | None) -> str:
    return " " if value is None else f"{value:.14f}"


def parse_table(text: str, path: Path) -> list[list[str]]:
    """The rows that hold anything, with the separator that a spreadsheet may have chosen."""
    separator = max(",;\t", key=text.lstrip().partition("\n")[0].count)
    try:
        return [row for row in csv.reader(io.StringIO(text), delimiter=separator) if any(map(str.strip, row))]
    except csv.Error as error:
        raise MsprobeError(f"{path} is not a CSV file ({error}). Give a file that `msprobe acc_check` wrote.") from None


def write_table(path: Path, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    # The byte-order mark makes a spreadsheet read the Chinese titles as UTF-8.
    with replacing(path) as partial, partial.open("w", encoding="utf-8-sig", errors="replace", newline="") as file:
        csv.writer(file).writerows([header, *rows])


def append_rows(path: Path, rows: list[list[str]]) -> None:
    text = io.StringIO()
    csv.writer(text).writerows(rows)
    with path.open("ab", buffering=0) as file:  # one write, so that no signal parts a row
        file.write(text.getvalue().encode(errors="replace"))
