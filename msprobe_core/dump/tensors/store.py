"""Tensor files: written behind the training thread, each content once, and read back by memory mapping."""

import os
import shutil
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import xxhash

from msprobe_core.dump.names import file_name
from msprobe_core.dump.tensors.pt import read_pt, write_pt
from msprobe_core.dump.tensors.spool import Spool
from msprobe_core.numerics.dtypes import Array

TENSOR_FOLDER = "dump_tensor_data"

_Content = tuple[bytes, np.dtype[np.generic], tuple[int, ...]]


def read_tensor(folder: Path, data_name: str) -> Array:
    """The tensor that `data_name` names in a rank folder. Raises OSError or ValueError with the reason."""
    tensors = folder / TENSOR_FOLDER
    path = tensors / data_name
    if path.parent != tensors or (path.is_symlink() and path.resolve().parent != tensors.resolve()):
        raise ValueError("its name leads outside the dump")
    if not path.is_file():
        raise FileNotFoundError("the file is missing")
    return read_pt(path) if path.suffix == ".pt" else read_npy(path)


def read_npy(path: Path) -> Array:
    """Map the array of a `.npy` file into memory. Raises ValueError for anything but one plain array."""
    try:
        return np.asarray(np.lib.format.open_memmap(path, "r"))  # type: ignore[no-untyped-call,unused-ignore]
    except OSError:
        raise
    except Exception as error:  # NumPy's header parser fails in many ways
        raise ValueError(f"it is not a plain NumPy array ({error})") from None


def for_npy(array: Array) -> Array:
    """The format has no bfloat16 or float8; float32 holds them exactly."""
    return array if array.dtype.isbuiltin == 1 else array.astype(np.float32)


def write_npy(file: str | BinaryIO, array: Array) -> None:
    np.save(file, for_npy(array), allow_pickle=False)


class TensorStore:
    """Saves the tensors of one process. A content seen in this step or the one before becomes a hard link.

    Paths are plain text here: a step has thousands, and a `Path` costs as much as a link.
    """

    def __init__(self, suffix: str, on_failure: Callable[[str, Exception], None]) -> None:
        self._suffix = suffix
        self._write = write_pt if suffix == ".pt" else write_npy
        self._on_failure = on_failure
        self._folder = ""
        self._stored: dict[_Content, str] = {}
        self._stored_before: dict[_Content, str] = {}
        self._spool = Spool()
        self._lock = threading.Lock()

    def begin_step(self, folder: Path) -> None:
        self._folder = str(folder / TENSOR_FOLDER)
        self._stored_before, self._stored = self._stored, {}

    def save(self, row: str, array: Array) -> str:
        """Save the values that `array` has now, and return their `data_name`."""
        name = file_name(row, self._suffix)
        path = f"{self._folder}/{name}"
        with self._lock:
            if not self._stored:
                Path(self._folder).mkdir(parents=True, exist_ok=True)
            is_copy = not array.flags.c_contiguous
            array = self._spool.copy(array) if is_copy else array
            content = (xxhash.xxh3_128_digest(array.reshape(-1).view(np.uint8).data), array.dtype, array.shape)
            if content in self._stored:
                self._spool.submit(self._put, _link, path, self._stored[content])
            elif not self._link_to_last_step(content, path):
                self._store(path, array, is_copy)
            self._stored.setdefault(content, path)
        return name

    def drain(self) -> None:
        """Wait until every file is on disk."""
        with self._lock:
            self._spool.drain()

    def _link_to_last_step(self, content: _Content, path: str) -> bool:
        """At once, while the values are still at hand: that step may have been moved or deleted."""
        if content in self._stored_before:
            with suppress(OSError):
                os.link(self._stored_before[content], path)
                return True
        return False

    def _store(self, path: str, array: Array, is_copy: bool) -> None:
        if self._spool.has_room_for(array):
            self._spool.submit(self._put, self._write, path, array if is_copy else self._spool.copy(array))
        else:
            self._put(self._write, path, array)

    def _put(self, write: Callable[[str, Any], None], path: str, source: Any) -> None:
        try:
            write(path, source)
        except Exception as error:
            with suppress(OSError):
                Path(path).unlink()  # half a file is of no use, and takes the room that dump.json needs
            self._on_failure(Path(path).name, error)


def _link(path: str, original: str) -> None:
    try:
        os.link(original, path)
    except FileNotFoundError:  # the original could not be written, which has been reported
        pass
    except OSError:  # the file system has no links, or no more for this file
        shutil.copyfile(original, path)
