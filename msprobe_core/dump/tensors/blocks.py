"""The binary file beside dump.json: row sketches and the values of small tensors, each content once."""

import logging
import os
import struct
import threading
import weakref
from pathlib import Path
from typing import Any, BinaryIO

import xxhash

log = logging.getLogger("msprobe")

BLOCK_FILE = "sketches.bin"
_HEADER = struct.Struct("<QQ")  # the length of the content, and its XXH3
_ALIGNMENT = 8
_PADDINGS = [bytes(-size % _ALIGNMENT) for size in range(_ALIGNMENT)]


class BlockWriter:
    """Names each block by its offset at once, and writes it with the next `flush`."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / BLOCK_FILE
        self._offsets: dict[bytes, int] = {}
        """By header."""
        self._unwritten: list[bytes] = []
        self._end = 0
        self._file: BinaryIO | None = None
        self._lock = threading.Lock()

    def add(self, content: bytes) -> int:
        size = len(content)
        header = _HEADER.pack(size, xxhash.xxh3_64_intdigest(content))
        with self._lock:
            offset = self._offsets.setdefault(header, self._end)
            if offset == self._end:
                padding = _PADDINGS[size % _ALIGNMENT]
                self._unwritten += header, content, padding
                self._end += _HEADER.size + size + len(padding)
        return offset

    def flush(self) -> None:
        """Blocks that cannot be written are given up. They leave a gap, so that later ones keep their offsets."""
        with self._lock:
            text, self._unwritten = b"".join(self._unwritten), []
            if not text:
                return
            if self._file is None:
                self._file = os.fdopen(os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o666), "wb", buffering=0)
            while text:  # a write falls short as the disk fills, and the next one says why
                text = text[os.pwrite(self._file.fileno(), text, self._end - len(text)) :]

    def close(self) -> None:
        """Another `flush` opens the file again."""
        with self._lock:
            file, self._file = self._file, None
        if file is not None:
            file.close()


class BlockReader:
    """Opens the file when the first block is asked for. A map of it would count as memory in use."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / BLOCK_FILE
        self._file: int | None = None
        self._size = 0
        self._has_warned = False

    def __reduce__(self) -> tuple[Any, ...]:
        return BlockReader, (self._path.parent,)

    def read(self, offset: int, length: int) -> bytes | None:
        """The content of the block at `offset`; None, with one warning, unless it is intact and `length` bytes long."""
        try:
            if self._file is None:
                self._file = os.open(self._path, os.O_RDONLY | os.O_NONBLOCK)
                weakref.finalize(self, os.close, self._file)
                self._size = os.fstat(self._file).st_size
            is_inside = offset + _HEADER.size + length <= self._size
            block = os.pread(self._file, _HEADER.size + length, offset) if is_inside else b""
        except OSError as error:
            problem = f"cannot be read ({error.strerror})"
        else:
            content = block[_HEADER.size :]
            if block.startswith(_HEADER.pack(length, xxhash.xxh3_64_intdigest(content))):
                return content
            problem = "is damaged"
        if not self._has_warned:
            self._has_warned = True
            log.warning("msprobe: %s %s, so row sketches are missing. Copy or record it again.", self._path, problem)
        return None
