"""Tables as one pandas DataFrame."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import msgspec
import pandas as pd

from msprobe_core.compare.combine.layers import Layer
from msprobe_core.io.cells import from_text, number_or
from msprobe_core.report.tables.columns import METRICS, SUMMARIES
from msprobe_core.report.tables.table import read_rows

_NUMERIC = {*METRICS["tensor"], *METRICS["statistics"], *SUMMARIES}


def read_frame(
    tables: Mapping[tuple[int, int], Path], errors: Mapping[tuple[int, int], Sequence[float]]
) -> pd.DataFrame:
    """Both are by step and rank. Metrics and statistics are floats, and NaN where the table has a word."""
    frames = []
    for (step, rank), path in sorted(tables.items()):
        header, *rows = read_rows(path)
        cells = {
            name: [convert(row[place]) for row in rows]
            for place, name in enumerate(header)
            for convert in [_number if name in _NUMERIC else from_text]
        }
        frames.append(
            pd.DataFrame(
                {"step": [step] * len(rows), "rank": [rank] * len(rows), **cells, "error": list(errors[step, rank])}
            )
        )
    return pd.concat([frame for frame in frames if len(frame)] or frames, ignore_index=True)


def layers_frame(layers: Sequence[Layer]) -> pd.DataFrame:
    frame = pd.DataFrame(map(msgspec.structs.astuple, layers), columns=Layer.__struct_fields__)
    return frame.astype({name: float for name in frame.columns if name.endswith(("error", "effect"))})


def _number(cell: str) -> float:
    return number_or(cell.removesuffix("%"), {"True": 1.0, "False": 0.0}.get(cell, math.nan))
