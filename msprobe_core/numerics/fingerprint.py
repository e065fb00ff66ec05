"""The fingerprint: sixteen fixed ±1 projections of a tensor's elements. The signs belong to the dump format.

The elements, in row-major order, are laid out in rows. Projection (i, j) weighs the element in row r and column c
with row sign i of r times column sign j of c. Being linear, it turns ‖a - b‖ into a distance of sixteen numbers.
"""

import math
import struct

import numpy as np

from msprobe_core.numerics.dtypes import Array

# Big-endian, so that the base64 never begins with `+`: mindstudio-probe refuses text that looks like a formula.
_LAYOUT = struct.Struct(">16f")
_ROW_SALT, _COLUMN_SALT = 0x9E3779B9, 0x7F4A7C15


def row_width(count: int) -> int:
    """Primes, so that rows never line up with a tensor's axes; short for a small tensor, so that it has several."""
    return 7 if count < 256 else 31 if count < 4096 else 251


def row_signs(first: int, count: int) -> Array:
    """The four signs of each of `count` rows from row `first` on, with shape (4, count)."""
    return _signs(first, count, _ROW_SALT)


def column_signs(width: int) -> Array:
    """The four signs of each column, with shape (4, width)."""
    return _signs(0, width, _COLUMN_SALT)


def _signs(first: int, count: int, salt: int) -> Array:
    mixed = (np.arange(first, first + count, dtype=np.uint64) + np.uint64(salt)).astype(np.uint32)
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        mixed = (mixed ^ (mixed >> np.uint32(shift))) * np.uint32(factor)
    bits = (mixed >> np.arange(28, 32, dtype=np.uint32)[:, None]) & np.uint32(1)
    return 1.0 - 2.0 * bits


def pack(projections: Array, norm: float) -> bytes:
    """Stored as fractions of the norm, so that float32 holds them at any magnitude."""
    return _LAYOUT.pack(*(projections.ravel() / norm if norm else np.zeros(16)))


def unpack(fingerprint: bytes, norm: float) -> list[float]:
    """The projections, scaled so that their Euclidean length estimates the tensor's norm."""
    scale = norm / 4
    return [share * scale for share in _LAYOUT.unpack(fingerprint)]


def distance(a: bytes, a_norm: float, b: bytes, b_norm: float) -> float:
    """An estimate of ‖a - b‖."""
    ours, theirs = _LAYOUT.unpack(a), _LAYOUT.unpack(b)
    scale = max(a_norm, b_norm)
    if min(a_norm, b_norm) <= 0:
        return math.dist(unpack(a, a_norm), unpack(b, b_norm))
    # ‖xA - yB‖² = xy‖A - B‖² + (x - y)(x‖A‖² - y‖B‖²): no scaled copies, and no cancellation when A ≈ B.
    x, y = a_norm / scale, b_norm / scale
    squared = x * y * math.dist(ours, theirs) ** 2 + (x - y) * (
        x * math.hypot(*ours) ** 2 - y * math.hypot(*theirs) ** 2
    )
    return math.sqrt(max(squared, 0.0)) * scale / 4
