"""The table of modules by their own error."""

from collections.abc import Sequence
from pathlib import Path

import msgspec

from msprobe_core.compare.combine.layers import Layer
from msprobe_core.io.cells import as_text, printable
from msprobe_core.io.tables import format_rows

LAYERS = "layers.csv"


def write_layers(folder: Path, layers: Sequence[Layer]) -> None:
    rows = ([_cell(value) for value in msgspec.structs.astuple(layer)] for layer in layers)
    (folder / LAYERS).write_text(format_rows([Layer.__struct_fields__, *rows]), encoding="utf-8")


def _cell(value: str | float | None) -> str:
    return as_text(printable(value)) if isinstance(value, str) else "" if value is None else f"{value:.3e}"
