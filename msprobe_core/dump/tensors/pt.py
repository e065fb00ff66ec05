"""Read and write one tensor in PyTorch's `.pt` format, without PyTorch and without running a pickle."""

import math
import os
import pickletools
import struct
import zipfile
import zlib
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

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
_LOCAL_HEADER = struct.Struct("<26xHH")
_ALIGNMENT = 64
_LONGEST_PICKLE = 1 << 16  # a tensor's description takes some 200 bytes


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
        with path.open("rb") as file, zipfile.ZipFile(file) as archive:
            members = {info.filename.partition("/")[2]: info for info in archive.infolist()}
            with archive.open(members["data.pkl"]) as description:
                key, dtype, offset, shape, strides = _find_tensor(_outline(description.read(_LONGEST_PICKLE)))
            data = members[f"data/{key}"]
            if data.compress_type != zipfile.ZIP_STORED:
                raise ValueError("its data is compressed")
            file.seek(data.header_offset)
            start = data.header_offset + _LOCAL_HEADER.size + sum(_LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size)))
        if 0 in shape:
            return np.empty(shape, dtype)
        raw = np.memmap(path, np.uint8, "r", start, (data.file_size,))
        # NumPy checks that the shape, offset and strides stay inside the buffer.
        return np.ndarray(shape, dtype, raw, offset * dtype.itemsize, [step * dtype.itemsize for step in strides])
    except OSError:
        raise
    except Exception as error:  # a damaged archive or pickle can fail in any way
        raise ValueError(f"it is not a plain tensor saved by PyTorch ({error})") from None


class _Called(NamedTuple):
    """A call that the pickle asks for. It is never made."""

    function: str
    args: tuple[Any, ...]


def _find_tensor(outline: _Called) -> tuple[str, np.dtype[Any], int, tuple[int, ...], tuple[int, ...]]:
    while outline.function.startswith("torch._utils _rebuild_parameter"):
        outline = outline.args[0]
    if outline.function == "torch._tensor _rebuild_from_type_v2":
        outline = _Called(outline.args[0], outline.args[2])
    if outline.function not in ("torch._utils _rebuild_tensor_v2", "torch._utils _rebuild_tensor_v3"):
        raise ValueError(f"it calls {outline.function}")
    (_, storage, key, *_), offset, shape, strides = outline.args[:4]
    name = outline.args[6].split()[1] if outline.function.endswith("v3") else _DTYPES[storage.split()[1]]
    dtype = numpy_dtype(name)
    if dtype.hasobject or not dtype.itemsize:
        raise ValueError(f"its dtype is {name}")
    return key, dtype, offset, shape, strides


def _outline(pickled: bytes) -> Any:
    """Follow a pickle's stack as inert data: a global is its name, and a call is a `_Called`."""
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[Any, Any] = {}
    for opcode, argument, _ in pickletools.genops(pickled):
        name = opcode.name
        if name == "MARK":
            marks.append(len(stack))
        elif name.endswith("PUT") or name == "MEMOIZE":
            memo[len(memo) if argument is None else argument] = stack[-1]
        elif name.endswith("GET"):
            stack.append(memo[argument])
        elif name not in ("PROTO", "FRAME", "STOP", "BINPERSID"):
            start = marks.pop() if pickletools.markobject in opcode.stack_before else None
            start = len(stack) - len(opcode.stack_before) if start is None else start
            taken, stack[start:] = tuple(stack[start:]), []
            if name.endswith(("TUPLE", "TUPLE1", "TUPLE2", "TUPLE3")):
                stack.append(taken)
            elif name == "REDUCE":
                stack.append(_Called(*taken))
            elif name == "STACK_GLOBAL":
                stack.append(" ".join(taken))
            elif name not in ("SETITEMS", "APPENDS"):
                stack.append(argument)
    return stack[-1]
