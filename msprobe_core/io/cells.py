"""Keep users' text as text in a spreadsheet and in the terminal."""

from typing import TypeVar

Fallback = TypeVar("Fallback")

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def as_text(cell: str) -> str:
    """A text cell for a CSV file. A leading apostrophe keeps a spreadsheet from reading it as a formula."""
    return "'" + cell if cell.lstrip(" ").startswith(_FORMULA_STARTS) else cell


def text_cell(text: str) -> str:
    """`as_text`, on one line."""
    return as_text(printable(text))


def from_text(cell: str) -> str:
    """Undo `as_text`."""
    return cell[1:] if cell.startswith("'") and as_text(cell[1:]) == cell else cell


def number_or(cell: str, fallback: Fallback) -> float | Fallback:
    try:
        return float(cell)
    except ValueError:
        return fallback


def printable(text: str) -> str:
    """`text` with its control characters spelt out, so that it cannot steer a terminal."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
