"""The rows of either monitor's CSV files, also after a spreadsheet has saved them."""

import unicodedata
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from msprobe_core.errors import MsprobeError
from msprobe_core.io.tables import parse_table
from msprobe_core.io.text import read_text

Cells = dict[str, str]


class MonitorRow(NamedTuple):
    stage: int
    name: str
    step: int
    micro: int | None
    values: dict[str, float]
    is_empty: bool = False
    """Whether the tensor has no elements, like the input of an expert that got no token."""


def parse_rows(
    path: Path, keys: Sequence[str], parse: Callable[[Cells], MonitorRow], is_scrambled: bool = False
) -> Iterator[tuple[Cells, MonitorRow]]:
    """Passes over rows of units or totals, and one that a killed job left unfinished. Other damage is an error."""
    text = read_text(path)
    header, *lines = parse_table(text, "vpp_stage", path) or [[] if text else list(keys)]
    if not set(keys) <= set(header):
        raise MsprobeError(f"{path} lacks the monitor's columns {', '.join(keys)}. Move it out of the folder.")
    for line in (line for line in lines if len(line) >= len(header)):
        cells = dict(zip(header, line))
        try:
            yield cells, parse(cells)
        except ValueError as error:
            is_data = all(any(map(str.isdecimal, cells[key])) for key in ("vpp_stage", "step"))
            if is_data and not is_scrambled and (line is not lines[-1] or text.endswith("\n")):
                raise MsprobeError(f"{path}, step {cells['step']}: {error}. Fix the cell, or remove its row.") from None


def number(cells: Cells, column: str) -> float:
    cell = cells[column]
    try:
        return float((cell or "nan") if cell.isascii() else unicodedata.normalize("NFKC", cell).replace("\u2212", "-"))
    except ValueError:
        raise ValueError(f"`{column}` is {cell[:40]!r}, which is no plain number") from None


def whole_number(cells: Cells, column: str) -> int:
    if not (value := number(cells, column)).is_integer():
        raise ValueError(f"`{column}` is {cells[column][:40]!r}, which is no whole number")
    return int(value)
