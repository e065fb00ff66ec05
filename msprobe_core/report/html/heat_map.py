"""A matrix reduced to the cells of a heat map, each of which stands for the worst element of a block."""

from collections.abc import Callable
from itertools import pairwise

import msgspec
import numpy as np

from msprobe_core.numerics.dtypes import Array

BROKEN = -1.0
"""The shade of a cell with NaN or Inf in one run only."""
_MOST_ROWS, _MOST_COLUMNS = 32, 64


class Axis(msgspec.Struct):
    title: str
    labels: list[str]
    """The index at which each block begins."""


class HeatMap(msgspec.Struct):
    rows: Axis
    columns: Axis
    cells: list[list[tuple[float, str] | None]]
    """A shade from 0 to 1, and the read-out. None where the matrix has no element."""
    is_reduced: bool
    """Whether a cell may stand for several elements."""
    has_broken: bool


def heat_map(
    shades: Array, titles: tuple[str, str], row_label: Callable[[int], str], read_out: Callable[[int, int], str]
) -> HeatMap:
    """`shades` lie between 0 and 1, or are Inf for a broken element, or negative for an absent one."""
    rows, columns = (
        [block * size // min(size, most) for block in range(min(size, most) + 1)]
        for size, most in zip(shades.shape, (_MOST_ROWS, _MOST_COLUMNS))
    )

    def cell(top: int, bottom: int, left: int, right: int) -> tuple[float, str] | None:
        down, across = divmod(int(shades[top:bottom, left:right].argmax()), right - left)
        shade = float(shades[top + down, left + across])
        if shade < 0:
            return None
        return BROKEN if shade == np.inf else round(shade, 5), read_out(top + down, left + across)

    return HeatMap(
        Axis(titles[0], list(map(row_label, rows[:-1]))),
        Axis(titles[1], list(map(str, columns[:-1]))),
        [[cell(*band, *span) for span in pairwise(columns)] for band in pairwise(rows)],
        shades.shape != (len(rows) - 1, len(columns) - 1),
        bool(shades.max() == np.inf),
    )


def index_of(flat: int, shape: tuple[int, ...]) -> list[int]:
    return list(map(int, np.unravel_index(flat, shape))) if shape else []


def axes_title(count: int) -> str:
    """For the leading axes of a tensor."""
    return {0: "", 1: "axis 0"}.get(count, f"axes 0–{count - 1}")
