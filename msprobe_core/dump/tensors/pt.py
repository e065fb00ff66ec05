"""Read and write one tensor in PyTorch's `.pt` format, without PyTorch and without running a pickle."""

import math
import os
import struct
import zipfile
import zlib
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from msprobe_core.io.pickles import Called, outline
from msprobe_core.numerics.dtypes import Array, numpy_dtype

_STORAGES = {
    "float32": "FloatStorage",
    "float64": "DoubleStorage",
    "float16": "HalfStorage",
    "bfloat16": "BFloat16Storage",
    "int64": "LongStorage",
    "int32": "IntStorage",
    "int16": "ShortStorage",
    "int8": "CharStorage",
    "uint8": "ByteStorage",
    "bool": "BoolStorage",
    "complex64": "ComplexFloatStorage",
    "complex128": "ComplexDoubleStorage",
}
_DTYPES = {storage: dtype for dtype, storage in _STORAGES.items()}
# Each begins with the storage, offset, shape and strides. torch_npu 2.7 and 2.8 save a device tensor with the last.
_REBUILDERS = (
    "torch._utils _rebuild_tensor",
    "torch._utils _rebuild_tensor_v2",
    "torch._utils _rebuild_tensor_v3",
    "torch_npu.utils.storage _rebuild_npu_tensor",
)
_LOCAL_HEADER = struct.Struct("<26xHH")
_ALIGNMENT = 64
_LONGEST_PICKLE = 1 << 16  # a tensor's description takes some 200 bytes


class PickledTensor(NamedTuple):
    """`offset` and `strides` are in elements."""

    storage_key: str
    dtype: np.dtype[Any]
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    is_float4: bool
    """Whether each element is a byte that holds two 4-bit floats."""


def write_pt(path: str | Path, array: Array) -> None:
    """Write a contiguous array so that `torch.load` gives it back with its dtype."""
    head, tail = _envelope(array.dtype, array.shape)
    parts = [memoryview(head), array.reshape(-1).view(np.uint8).data, memoryview(tail)]
    # Three system calls where `open` makes eight: at each, this thread and the training one trade the interpreter.
    file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666)
    try:
        while parts:
            written = os.writev(file, parts)  # at most 2 GB, and less as the disk fills
            while parts and written >= len(parts[0]):
                written -= len(parts.pop(0))
            parts[:1] = [part[written:] for part in parts[:1]]
    finally:
        os.close(file)


@lru_cache(maxsize=1024)
def _envelope(dtype: np.dtype[Any], shape: tuple[int, ...]) -> tuple[bytes, bytes]:
    """The bytes of a ZIP64 archive before and after the values.

    The values have no CRC, as after `torch.serialization.set_crc32_options(False)`: it costs more than the write.
    """
    size = math.prod(shape) * dtype.itemsize
    members = {b"t/data.pkl": _describe(dtype, shape), b"t/version": b"3\n", b"t/data/0": b""}
    head = directory = b""
    for name, content in members.items():
        sizes = struct.pack("<HHQQ", 1, 16, *[len(content) if content else size] * 2)
        fields = struct.pack("<HHHHHIIIH", 45, 0, 0, 0, 33, zlib.crc32(content), 2**32 - 1, 2**32 - 1, len(name))
        directory += b"PK\1\2\x2d\0" + fields + struct.pack("<H10xI", len(sizes), len(head)) + name + sizes
        padding = -(len(head) + _LOCAL_HEADER.size + len(name) + len(sizes) + 4) % _ALIGNMENT
        extra = sizes + struct.pack("<2sH", b"FB", padding) + bytes(padding)
        head += b"PK\3\4" + fields + struct.pack("<H", len(extra)) + name + extra + content
    start, count = len(head) + size, len(members)
    end = struct.pack("<4sQHH8xQQQQ", b"PK\6\6", 44, 45, 45, count, count, len(directory), start)
    end += struct.pack("<4sIQI", b"PK\6\7", 0, start + len(directory), 1)
    end += struct.pack("<4s4xHHII2x", b"PK\5\6", count, count, len(directory), min(start, 2**32 - 1))
    return head, directory + end


def _describe(element: np.dtype[Any], shape: tuple[int, ...]) -> bytes:
    """The pickle that `torch.save` would write for such a tensor."""

    def text(value: str) -> bytes:
        return b"X" + struct.pack("<I", len(value)) + value.encode()

    def integer(value: int) -> bytes:
        return b"\x8a\x08" + struct.pack("<q", value)

    def integers(values: Any) -> bytes:
        return b"(" + b"".join(map(integer, values)) + b"t"

    name, size = element.name, math.prod(shape)
    if name in _STORAGES:
        version, storage, length, dtype = 2, f"ctorch\n{_STORAGES[name]}\n", size, ""
    else:
        version, storage, length, dtype = (
            3,
            "ctorch.storage\nUntypedStorage\n",
            size * element.itemsize,
            f"ctorch\n{name}\n",
        )
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    return b"".join(
        [
            b"\x80\x02" + f"ctorch._utils\n_rebuild_tensor_v{version}\n(".encode(),
            b"(" + text("storage") + storage.encode() + text("0") + text("cpu") + integer(length) + b"tQ",
            integer(0) + integers(shape) + integers(strides),
            b"\x89ccollections\nOrderedDict\n)R" + dtype.encode() + b"tR.",
        ]
    )


def read_pt(path: Path) -> Array:
    """Map the tensor of a `.pt` file into memory. Raises ValueError for anything but one plain tensor."""
    try:
        with path.open("rb") as file:
            content, storages = read_archive(file, _LONGEST_PICKLE)
        key, dtype, offset, shape, strides, _ = find_tensor(content)
        start, size = storages[key]
        if 0 in shape:
            return np.empty(shape, dtype)
        raw = np.memmap(path, np.uint8, "r", start, (size,))
        # NumPy checks that the shape, offset and strides stay inside the buffer.
        return np.ndarray(shape, dtype, raw, offset * dtype.itemsize, [step * dtype.itemsize for step in strides])
    except OSError:
        raise
    except Exception as error:  # a damaged archive or pickle can fail in any way
        raise ValueError(f"it is not a plain tensor saved by PyTorch ({error})") from None


def read_archive(file: Any, longest_pickle: int = 1 << 30) -> tuple[Any, dict[str, tuple[int, int]]]:
    """The outline of what `torch.save` was given, and the position and the size in bytes of each storage."""
    places = {}
    for info in zipfile.ZipFile(file).infolist():
        name = info.filename.partition("/")[2]
        if name.startswith("data"):
            if info.compress_type != zipfile.ZIP_STORED:
                raise ValueError("its data is compressed")
            file.seek(info.header_offset)
            start = info.header_offset + _LOCAL_HEADER.size + sum(_LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size)))
            places[name.removeprefix("data/")] = start, info.file_size
    start, size = places.pop("data.pkl")
    file.seek(start)
    return outline(file.read(min(size, longest_pickle))), places


def find_tensor(call: Called) -> PickledTensor:
    """Raises TypeError for a tensor that is not plain, such as a sparse or a distributed one."""
    while call.function.startswith("torch._utils _rebuild_parameter"):
        call = call.args[0]
    if call.function.startswith("torch._tensor _rebuild_from_type"):
        call = Called(call.args[0], call.args[2])
    if call.function not in _REBUILDERS:
        raise TypeError(f"it calls {call.function}")
    (_, storage, key, *_), offset, shape, strides = call.args[:4]
    if not call.function.endswith("v3"):
        return PickledTensor(key, storage_dtype(storage), offset, shape, strides, False)
    name = call.args[6].split()[1]
    is_float4 = name == "float4_e2m1fn_x2"
    dtype = numpy_dtype("uint8" if is_float4 else name)
    if dtype.hasobject or not dtype.itemsize:
        raise TypeError(f"its dtype is {name}")
    return PickledTensor(key, dtype, offset, shape, strides, is_float4)


def storage_dtype(storage: str) -> np.dtype[Any]:
    """`storage` is a class, such as `torch FloatStorage`."""
    name = storage.split()[1]
    return numpy_dtype("uint8" if name == "UntypedStorage" else _DTYPES[name])
