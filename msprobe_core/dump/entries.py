"""The JSON that describes one tensor or number."""

import math
from functools import cache
from typing import Any

import msgspec

from msprobe_core.numerics.dtypes import canonical_dtype
from msprobe_core.numerics.summary import Summary

Entry = dict[str, Any]

FORMAT = 1
STATISTICS = ("Max", "Min", "Mean", "Norm")
NO_STATISTICS = dict.fromkeys(STATISTICS)
"""Those of a tensor that has no values."""


def number(value: float) -> float | msgspec.Raw:
    """A float for the encoder. The format spells non-finite ones as bare words, as Python's `json` does."""
    if math.isfinite(value):
        return value
    return msgspec.Raw(b"NaN" if math.isnan(value) else b"Infinity" if value > 0 else b"-Infinity")


def encodable(text: str) -> str:
    """Text that JSON can hold: a lone surrogate, as from a file name that is not UTF-8, becomes a question mark."""
    return text if text.isascii() else text.encode(errors="replace").decode()


def add_summary(entry: Entry, summary: Summary, dtype: str) -> None:
    """Fill in the statistics and the fingerprint of a tensor of `dtype`, in any framework's spelling."""
    high, low, mean, norm, nan, posinf, neginf, entry["fingerprint"], masked, _, _ = summary
    if masked is not None:
        entry["masked"] = {"fills": masked.fills, "where": masked.where, "fingerprint": masked.fingerprint}
        entry["masked"].update(zip(STATISTICS, map(number, (masked.max, masked.min, masked.mean, masked.norm))))
    if nan or posinf or neginf:
        _add_nonfinite(entry, summary)
        return
    if exact := exact_type(dtype):
        high, low = exact(high), exact(low)
    entry["Max"], entry["Min"], entry["Mean"] = high, low, mean
    entry["Norm"] = norm if norm < math.inf else number(norm)


@cache
def exact_type(dtype: str) -> type | None:
    """What holds an element of `dtype`, unless that is a float."""
    name = canonical_dtype(dtype)
    return bool if name == "bool" else int if "int" in name else None


def _add_nonfinite(entry: Entry, summary: Summary) -> None:
    """The four statistics are what plain arithmetic gives; those of the finite elements stand beside them."""
    entry.update(zip(STATISTICS, map(number, summary.overall(math.prod(entry["shape"])))))
    entry["nonfinite"] = {"nan": summary.nan, "posinf": summary.posinf, "neginf": summary.neginf}
    entry["finite"] = dict(zip(STATISTICS, map(number, summary[:4])))
