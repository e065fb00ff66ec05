"""JSON and tensors in one safetensors file, for calls that are sent to a checker or replayed.

Each tensor is stored as bytes, with its dtype and shape in the metadata, since safetensors has no complex128 and
cannot give float8 to NumPy.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import xxhash
from safetensors import SafetensorError, safe_open

from msprobe_core.io.atomic import replacing
from msprobe_core.numerics.dtypes import Array, numpy_dtype

_CHUNK = 1 << 20


class Packed:
    """The file's bytes, in chunks. `safetensors.numpy.save` cannot stream, and takes twice the tensors' size."""

    def __init__(self, content: Any, arrays: Mapping[str, Array]) -> None:
        self._parts = [np.ascontiguousarray(array).reshape(-1).view(np.uint8) for array in arrays.values()]
        forms = {name: (index, array.dtype.name, array.shape) for index, (name, array) in enumerate(arrays.items())}
        text = msgspec.json.encode({"content": content, "tensors": forms}).decode()
        header: dict[str, Any] = {"__metadata__": {"msprobe": text, "xxh3": _digest(text, self._parts)}}
        for index, (part, end) in enumerate(zip(self._parts, accumulate(part.size for part in self._parts))):
            header[str(index)] = {"dtype": "U8", "shape": part.shape, "data_offsets": (end - part.size, end)}
        self._header = msgspec.json.encode(header)
        self.size = 8 + len(self._header) + sum(part.size for part in self._parts)

    def chunks(self) -> Iterator[bytes]:
        yield len(self._header).to_bytes(8, "little") + self._header
        for part in self._parts:
            yield from (part[start : start + _CHUNK].tobytes() for start in range(0, part.size, _CHUNK))

    def write(self, path: Path) -> None:
        with replacing(path) as partial, partial.open("wb") as file:
            file.writelines(self.chunks())


def read_content(path: Path) -> Any:
    with _opened(path) as (_, document):
        return document["content"]


def read_array(path: Path, name: str) -> Array | None:
    with _opened(path) as (file, document):
        if name not in document["tensors"]:
            return None
        index, dtype, shape = document["tensors"][name]
        return file.get_tensor(str(index)).view(numpy_dtype(dtype)).reshape(shape)


def verify(path: Path) -> None:
    """Raise ValueError unless the file holds what was packed."""
    with _opened(path) as (file, document):
        parts = (file.get_tensor(str(index)) for index in range(len(document["tensors"])))
        is_intact = _digest(file.metadata()["msprobe"], parts) == file.metadata()["xxh3"]
    if not is_intact:
        raise ValueError("it is damaged: its checksum does not match")


@contextmanager
def _opened(path: Path) -> Iterator[tuple[Any, dict[str, Any]]]:
    try:
        with safe_open(path, "numpy") as file:
            yield file, msgspec.json.decode(file.metadata()["msprobe"])
    except (SafetensorError, ValueError, TypeError, KeyError, RecursionError) as error:
        raise ValueError(f"it is damaged, or from another release of msprobe ({error})") from None


def _digest(text: str, parts: Iterable[Array]) -> str:
    digest = xxhash.xxh3_64(text.encode())
    for part in parts:
        digest.update(part.data)
    return digest.hexdigest()
