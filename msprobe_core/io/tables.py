"""CSV files, as we write them and as spreadsheets save them again."""

import csv
import io
import re
import string
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import Any

from msprobe_core.errors import MsprobeError
from msprobe_core.io.atomic import write_file
from msprobe_core.io.cells import text_cell

_MOST_TITLE_ROWS = 100
_PLAIN = f"{string.ascii_letters}{string.digits}._".encode()
_DECIMAL_COMMA = re.compile(r"-?\d+,\d+([eE][-+]?\d+)?%?")


def parse_table(text: str, column: str, path: Path) -> list[list[str]]:
    """The header that has `column`, in lower case, then the rows below it. Empty if there is no such header.

    The separator is the one that makes `column` a cell. Cells are stripped, and decimal commas become points.
    """
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    for separator in ",;\t|":
        lines = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
        try:
            for line in islice(lines, _MOST_TITLE_ROWS):
                if column.lower() in (header := [title.strip().lower() for title in line]):
                    return [header, *filter(any, (list(map(_tidy, line)) for line in lines))]
        except csv.Error as error:
            raise MsprobeError(f"{path} is not a CSV file ({error}). Check that it is the right file.") from None
    return []


def format_rows(rows: Iterable[Iterable[Any]], ending: str = "\n") -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator=ending).writerows(rows)
    return text.getvalue()


def write_table(path: Path, header: Iterable[Any], rows: Iterable[Iterable[Any]]) -> None:
    # The byte-order mark makes a spreadsheet read Chinese titles as UTF-8.
    write_file(path, "\ufeff" + format_rows([header, *rows], "\r\n"))


def quoted(text: str) -> str:
    """Text as a CSV cell: on one line, and no formula."""
    return text if _is_plain(text) else format_rows([[text_cell(text)]])[:-1]


def all_quoted(texts: list[str]) -> list[str]:
    return texts if _is_plain("".join(texts)) else list(map(quoted, texts))


def _is_plain(text: str) -> bool:
    return text.isascii() and not text.encode().translate(None, _PLAIN)


def _tidy(cell: str) -> str:
    cell = cell.strip()
    return cell.replace(",", ".") if "," in cell and _DECIMAL_COMMA.fullmatch(cell) else cell
