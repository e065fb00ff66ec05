"""Write weights a slab at a time. The libraries of both formats would need all of them in memory."""

import json
from collections.abc import Callable, Iterator, Mapping
from typing import BinaryIO

import numpy as np

from msprobe_core.checkpoint.files import safetensors_code
from msprobe_core.checkpoint.weights import StoredWeight
from msprobe_core.errors import MsprobeError
from msprobe_core.numerics.dtypes import Array

Writer = Callable[[BinaryIO, Mapping[str, StoredWeight], Callable[[], None]], None]
"""It calls the function after each weight."""

_SLAB = 32 << 20  # bytes
_MINDSPORE_TYPES = "Bool Int8 Int16 Int32 Int64 UInt8 UInt16 UInt32 UInt64 Float16 BFloat16 Float32 Float64".split()


def write_safetensors(file: BinaryIO, weights: Mapping[str, StoredWeight], advance: Callable[[], None]) -> None:
    """The widest dtypes come first, so that every tensor is aligned."""
    names = sorted(weights, key=lambda name: -weights[name].dtype.itemsize)
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name in names:
        weight = weights[name]
        if (code := safetensors_code(weight.dtype)) is None:
            raise MsprobeError(f"{name} is of {weight.dtype}, which safetensors lacks. Cast it in the source first.")
        start, end = end, end + weight.size * weight.dtype.itemsize
        header[name] = {"dtype": code, "shape": weight.shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    file.write(len(text).to_bytes(8, "little") + text)
    for name in names:
        file.writelines(slab.data for slab in _slabs(weights[name]))
        advance()


def write_ckpt(file: BinaryIO, weights: Mapping[str, StoredWeight], advance: Callable[[], None]) -> None:
    """The fields that `read_ckpt` names. MindSpore joins the values that follow each other under one tag."""
    types = {name.lower(): name.encode() for name in _MINDSPORE_TYPES}
    for name, weight in weights.items():
        if weight.dtype.name not in types:
            raise MsprobeError(f"{name} is of {weight.dtype}, which a .ckpt cannot hold. Write .safetensors instead.")
    for name, weight in weights.items():
        form = b"".join(b"\x08" + _varint(size) for size in weight.shape) + _field(2, types[weight.dtype.name])
        for slab in _slabs(weight):
            tensor = _field(2, form + _field(3, b"", slab.size), slab.size)
            file.write(_field(1, _field(1, name.encode()) + tensor, slab.size))
            file.write(slab.data)
        advance()


WRITERS: dict[str, Writer] = {".safetensors": write_safetensors, ".ckpt": write_ckpt}


def _slabs(weight: StoredWeight) -> Iterator[Array]:
    """Its bytes in row-major order."""
    rows = weight.shape[0]
    step = max(1, _SLAB * rows // max(weight.size * weight.dtype.itemsize, 1))
    for start in range(0, max(rows, 1), step):
        yield weight.narrow(0, start, min(step, rows - start)).array().reshape(-1).view(np.uint8)


def _field(number: int, start: bytes, following: int = 0) -> bytes:
    """The beginning of a protobuf field whose content is `start` and that many further bytes."""
    return _varint(number << 3 | 2) + _varint(len(start) + following) + start


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)
