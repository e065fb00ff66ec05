"""Write tables as a workbook, with the rows that need a look in colour."""

import math
import re
import tempfile
from collections.abc import Iterable, Mapping
from itertools import chain, count, islice
from pathlib import Path
from typing import Any

import xlsxwriter
from xlsxwriter.exceptions import FileCreateError

from msprobe_core.io.atomic import replacing
from msprobe_core.io.cells import from_text

_MOST_ROWS = (1 << 20) - 1  # of a sheet, below its header
_COLOURS = {"error": "#FFC7CE", "warning": "#FFEB9C"}
_NUMBER = re.compile(r"-?\d{1,300}(\.\d+)?(e-\d+|e\+[012]?\d?\d)?")
_ALWAYS_TEXT = re.compile(r"Name|MD5")  # a checksum may look like a number


def write_xlsx(path: Path, sheets: Mapping[str, Iterable[list[Any]]], typed: bool = False) -> None:
    """Each sheet's first row is its header. Rows that one sheet cannot hold go on in another.

    Unless the cells are `typed`, they are those of a CSV file, and text that spells a number becomes one.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with replacing(path) as partial, tempfile.TemporaryDirectory(prefix=".", dir=path.parent) as scratch:
            book = xlsxwriter.Workbook(partial, {"constant_memory": True, "tmpdir": scratch, "use_zip64": True})
            styles = {result: book.add_format({"bg_color": colour}) for result, colour in _COLOURS.items()}
            styles["header"] = book.add_format({"bold": True})
            for title, table in sheets.items():
                rows = iter(table)
                header = next(rows)
                ahead: list[list[str]] = []
                for number in count(1):
                    sheet = book.add_worksheet(title if number == 1 else f"{title[:26]} {number}")
                    _fill(sheet, header, islice(chain(ahead, rows), _MOST_ROWS), styles, typed)
                    if not (ahead := list(islice(rows, 1))):
                        break
            book.close()
    except FileCreateError as error:
        raise error.args[0] from None


def _fill(sheet: Any, header: list[str], rows: Iterable[list[Any]], styles: dict[str, Any], typed: bool) -> None:
    result = header.index("Result") if "Result" in header else None
    is_text = [typed or bool(_ALWAYS_TEXT.search(name)) for name in header]
    for column, name in enumerate(header):
        sheet.set_column(column, column, 60 if name.endswith(("Name", "message")) else max(14, len(name) + 4))
        sheet.write_string(0, column, name, styles["header"])
    number = 0
    for number, row in enumerate(rows, 1):
        style = None if result is None else styles.get(row[result])
        for column, cell in enumerate(row):
            if not isinstance(cell, str):
                sheet.write(number, column, cell if cell is None or math.isfinite(cell) else str(cell), style)
            elif not is_text[column] and _NUMBER.fullmatch(cell):
                sheet.write_number(number, column, float(cell), style)
            else:
                text = from_text(cell)
                # The writer takes text in <r> tags for markup of its own, and would not escape it.
                sheet.write_string(number, column, f" {text}" if text.startswith("<r>") else text, style)
    sheet.freeze_panes(1, 1)
    sheet.autofilter(0, 0, number, len(header) - 1)
