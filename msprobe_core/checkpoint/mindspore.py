"""The tensors of a MindSpore `.ckpt`. The protobuf package would load them all, so its fields are walked here."""

import math
import mmap
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from msprobe_core.checkpoint.weights import Index, Piece, Weight
from msprobe_core.numerics.dtypes import canonical_dtype, numpy_dtype

_CRC_TRAILER = 17  # bytes, beginning with `crc_num`


def read_ckpt(path: Path) -> dict[str, Weight]:
    """A value is a tag (1) and a tensor (2): dims (1), type (2) and content (3). A large tensor has several values."""
    weights: dict[str, Weight] = {}
    filled: dict[str, int] = {}
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        end = len(data) - _CRC_TRAILER * data[-_CRC_TRAILER:].startswith(b"crc_num")
        for _, span in _fields(data, slice(0, end)):
            value = dict(_fields(data, span))
            fields = list(_fields(data, value[2]))
            name, kind, content = data[value[1]].decode(), data[dict(fields)[2]].decode(), dict(fields)[3]
            if kind == "str":
                continue
            dtype, dims = numpy_dtype(canonical_dtype(kind)), tuple(size for key, size in fields if key == 1)
            count, done = (content.stop - content.start) // dtype.itemsize, filled.get(name, 0)
            shape = (1,) if dims in ((), (0,)) and count else dims
            pieces: list[Piece] = []
            for offset, corner, sizes in _boxes(shape, done, done + count):
                position = content.start + (offset - done) * dtype.itemsize
                pieces += Weight.stored(path, position, dtype, sizes).moved(corner)
            earlier = weights.get(name, Weight(shape, dtype, ()))
            weights[name], filled[name] = replace(earlier, pieces=(*earlier.pieces, *pieces)), done + count
    if short := [name for name, weight in weights.items() if filled[name] != weight.size]:
        raise ValueError(f"the values of {short[0]} do not fit its shape")
    return weights


def _boxes(shape: Index, start: int, stop: int) -> Iterator[tuple[int, Index, Index]]:
    """A run of row-major elements as boxes: the place of each in the run, its corner and its shape."""
    steps = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    while start < stop:
        axis = next(axis for axis, step in enumerate(steps) if start % step == 0 and step <= stop - start)
        corner = tuple(start // step % size for step, size in zip(steps, shape))
        count = min((stop - start) // steps[axis], shape[axis] - corner[axis])
        yield start, corner, (*[1] * axis, count, *shape[axis + 1 :])
        start += count * steps[axis]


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
