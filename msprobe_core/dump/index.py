"""index.bin, which tells a reader what repeats in dump.json, so that each form and each tensor is parsed once.

It holds no value that dump.json lacks. It describes each section in stretches of whole lines.
"""

import zlib
from typing import BinaryIO

import msgspec
import xxhash
from msgspec import Struct

INDEX_FILE = "index.bin"
SECTION_ENDS = {"data": b"\n},\n", "frames": b"\n}}\n"}
BETWEEN_LINES = b",\n"

Head = tuple[str, str | None, str | None, int | None]
"""A record's name, its `module`, its `parent` or `forward`, and its `position`."""


class StaleIndex(Exception):
    """The index does not describe this dump.json."""


class Columns(Struct, array_like=True):
    """The records of a stretch. Forms and tensors are numbered through the section, as they first appear."""

    forms: list[int]
    tensors: list[int]
    """Those of all records, one after the other."""
    tensor_counts: list[int]
    """Of each new form."""
    tensor_starts: list[int]
    tensor_lengths: list[int]
    """As the starts, of the first text of each new tensor."""


class Stretch(Struct, array_like=True):
    size: int
    """The bytes of its lines in dump.json."""
    digest: int
    heads: bytes
    """The JSON of a list with each record's `Head`. It is compressed, as the MessagePack of `columns` is."""
    columns: bytes

    @classmethod
    def of(cls, text: bytes, heads: list[bytes], columns: Columns) -> "Stretch":
        packed = zlib.compress(b"[%b]" % b",".join(heads), 1), zlib.compress(msgspec.msgpack.encode(columns), 1)
        return cls(len(text), _digest(text, *packed), *packed)

    def read(self, file: BinaryIO) -> tuple[bytes, Columns]:
        text = file.read(self.size)
        if _digest(text, self.heads, self.columns) != self.digest:
            raise StaleIndex
        return text, msgspec.msgpack.decode(zlib.decompress(self.columns), type=Columns)

    def read_heads(self) -> list[Head]:
        return msgspec.json.decode(zlib.decompress(self.heads), type=list[Head])


class DumpIndex(Struct, tag=1, tag_field="format"):
    data: list[Stretch]
    frames: list[Stretch]


def section_start(section: str) -> bytes:
    return b'"%s":{\n' % section.encode()


def _digest(text: bytes, heads: bytes, columns: bytes) -> int:
    return xxhash.xxh3_64_intdigest(text, seed=xxhash.xxh3_64_intdigest(heads + columns))
