"""A parcel: JSON and plain tensors in one run of bytes, which is sent, stored and read in place.

Layout: the magic, the JSON's length as 8 little-endian bytes, the JSON, each tensor's row-major bytes at a multiple of
64, and an XXH3-64 digest of all that.
"""

import json
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
import xxhash

from msprobe_core.io.text import replacing
from msprobe_core.numerics.dtypes import Array, numpy_dtype

_MAGIC = b"MSPROBE1"  # the digit is the format's version
_ALIGNMENT = 64
_LONGEST_JSON = 64 << 20
_DIGEST = 8
_CHUNK = 1 << 20


class Parcel(NamedTuple):
    content: Any
    arrays: dict[str, Array]


class Packed:
    """A parcel on its way out. It refers to the arrays, and copies no contiguous one."""

    def __init__(self, content: Any, arrays: Mapping[str, Array]) -> None:
        table = {name: [array.dtype.name, array.shape] for name, array in arrays.items()}
        text = msgspec.json.encode({"content": content, "tensors": table})
        head = np.frombuffer(_MAGIC + len(text).to_bytes(8, "little") + text, np.uint8)
        self._parts = [head, *(np.ascontiguousarray(array).reshape(-1).view(np.uint8) for array in arrays.values())]
        self.size = sum(_padded(part.size) for part in self._parts) + _DIGEST

    def chunks(self) -> Iterator[bytes]:
        """The bytes, about a megabyte at a time."""
        digest = xxhash.xxh3_64()
        pending: list[Any] = []
        for part in self._parts:
            for start in range(0, part.size, _CHUNK):
                piece = part[start : start + _CHUNK]
                pending += [piece.data, bytes(-piece.size % _ALIGNMENT)]
                if sum(map(len, pending)) >= _CHUNK:
                    chunk, pending = b"".join(pending), []
                    digest.update(chunk)
                    yield chunk
        rest = b"".join(pending)
        digest.update(rest)
        yield rest + digest.digest()

    def write(self, path: Path) -> None:
        with replacing(path) as partial, partial.open("wb") as file:
            file.writelines(self.chunks())


def read_parcel(path: Path) -> Parcel:
    """Map a parcel into memory. Raises ValueError with the reason if it is not one."""
    with path.open("rb") as file:
        start = file.read(16)
        length = int.from_bytes(start[8:], "little")
        if start[:8] != _MAGIC or length > _LONGEST_JSON:
            raise ValueError("it is not in the format of this release of msprobe")
        text = file.read(length)
    raw = np.memmap(path, np.uint8, "r")
    arrays: dict[str, Array] = {}
    offset = _padded(16 + length)
    try:
        document = json.loads(text)
        for name, (dtype_name, shape) in document["tensors"].items():
            dtype = numpy_dtype(dtype_name)
            if dtype.hasobject or dtype.name != dtype_name:
                raise TypeError(f"a tensor has the dtype {dtype_name}")
            arrays[name] = np.ndarray(shape, dtype, raw, offset)  # NumPy keeps it inside the buffer
            offset += _padded(math.prod(shape) * dtype.itemsize)
        return Parcel(document["content"], arrays)
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError, OverflowError) as error:
        raise ValueError(f"its description does not fit its bytes ({error})") from None


def verify_parcel(path: Path) -> None:
    """Raise ValueError unless the bytes are those that were packed."""
    digest, left = xxhash.xxh3_64(), path.stat().st_size - _DIGEST
    with path.open("rb") as file:
        while left > 0 and (chunk := file.read(min(left, _CHUNK))):
            digest.update(chunk)
            left -= len(chunk)
        if file.read() != digest.digest():
            raise ValueError("it is damaged: its checksum does not match")


def _padded(size: int) -> int:
    return size + -size % _ALIGNMENT
