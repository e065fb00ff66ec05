"""The tensors of a MindSpore `.ckpt`. The protobuf package would load them all, so its fields are walked here."""

import math
import mmap
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from msprobe_core.checkpoint.contents import Checkpoint
from msprobe_core.checkpoint.weights import StoredWeight, concatenate
from msprobe_core.numerics.dtypes import canonical_dtype, numpy_dtype

_CRC_TRAILER = 17  # bytes, beginning with `crc_num`


def read_ckpt(path: Path) -> Checkpoint:
    """A value is a tag (1) and a tensor (2): dims (1), type (2) and content (3). A large tensor has several values."""
    found = Checkpoint()
    runs: dict[str, list[StoredWeight]] = defaultdict(list)
    shapes = {}
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        end = len(data) - (_CRC_TRAILER if data[-_CRC_TRAILER:].startswith(b"crc_num") else 0)
        for _, span in _fields(data, slice(0, end)):
            value = dict(_fields(data, span))
            fields = list(_fields(data, value[2]))
            name, kind, content = data[value[1]].decode(), data[dict(fields)[2]].decode(), dict(fields)[3]
            if kind == "str":
                found.values[name] = data[content].decode(errors="replace")
            else:
                dtype, dims = numpy_dtype(canonical_dtype(kind)), tuple(size for key, size in fields if key == 1)
                count = (content.stop - content.start) // dtype.itemsize
                shapes[name] = (1,) if dims in ((), (0,)) and count else dims
                runs[name].append(StoredWeight.stored(path, content.start, dtype, (count,)))
    for name, shape in shapes.items():
        flat = concatenate(runs[name], 0)
        if flat.size != math.prod(shape):
            raise ValueError(f"the values of {name} do not fit its shape")
        found.weights[name] = flat.unflattened(shape)
    return found


def _fields(data: mmap.mmap, span: slice) -> Iterator[tuple[int, Any]]:
    """The number of each field, and its integer or the slice of its bytes."""
    position = span.start
    while position < span.stop:
        key, position = _varint(data, position)
        number, position = _varint(data, position)
        if key & 7 not in (0, 2) or (key & 7 and position + number > span.stop):
            raise ValueError("it is cut short, encrypted, or not a MindSpore checkpoint")
        yield key >> 3, slice(position, position + number) if key & 7 else number
        position += number if key & 7 else 0


def _varint(data: mmap.mmap, position: int) -> tuple[int, int]:
    number = 0
    for index, byte in enumerate(data[position : position + 10]):
        number |= (byte & 127) << 7 * index
        if byte < 128:
            return number, position + index + 1
    raise ValueError("it is cut short")
