"""Tensor files: written behind the training thread, each content once, and read back by memory mapping."""

import os
import shutil
import threading
from collections import deque
from collections.abc import Callable
from pathlib import Path

import numpy as np
import xxhash

from msprobe_core.dump.names import file_name
from msprobe_core.dump.ptfile import read_pt, write_pt
from msprobe_core.numerics.dtypes import Array

TENSOR_FOLDER = "dump_tensor_data"
_QUEUE_BYTES = 256 << 20  # how far the disk may fall behind before training waits for it

_Content = tuple[bytes, np.dtype[np.generic], tuple[int, ...]]


def read_tensor(folder: Path, data_name: str) -> Array:
    """The tensor that `data_name` names in a rank folder. Raises OSError or ValueError with the reason."""
    tensors = folder / TENSOR_FOLDER
    path = tensors / data_name
    if path.parent != tensors or (path.is_symlink() and path.resolve().parent != tensors.resolve()):
        raise ValueError("its name leads outside the dump")
    if not path.is_file():
        raise FileNotFoundError("the file is missing")
    if path.suffix == ".pt":
        return read_pt(path)
    try:
        return np.asarray(np.lib.format.open_memmap(path, "r"))
    except OSError:
        raise
    except Exception as error:  # NumPy's header parser fails in many ways
        raise ValueError(f"it is not a plain NumPy array ({error})") from None


def _write_npy(path: Path, array: Array) -> None:
    # The format has no bfloat16 or float8; float32 holds them exactly.
    np.save(path, array if array.dtype.isbuiltin == 1 else array.astype(np.float32), allow_pickle=False)


class TensorStore:
    """Saves the tensors of one process. A content seen in this step or the one before becomes a hard link."""

    def __init__(self, suffix: str, on_failure: Callable[[str, Exception], None]) -> None:
        self._suffix = suffix
        self._write = write_pt if suffix == ".pt" else _write_npy
        self._on_failure = on_failure
        self._folder = Path()
        self._stored: dict[_Content, Path] = {}
        self._stored_before: dict[_Content, Path] = {}
        self._jobs: deque[tuple[Path, Array | Path]] = deque()
        self._queued_bytes = 0
        self._changed = threading.Condition()
        self._working = False

    def begin_step(self, folder: Path) -> None:
        self._folder = folder / TENSOR_FOLDER
        self._stored_before, self._stored = self._stored, {}

    def save(self, row: str, array: Array) -> str:
        """Save the values that `array` has now, and return their `data_name`."""
        contiguous = array if array.flags.c_contiguous else array.copy()
        content = (xxhash.xxh3_128_digest(contiguous.reshape(-1).view(np.uint8).data), array.dtype, array.shape)
        name = file_name(row, self._suffix)
        path = self._folder / name
        twin = self._stored.get(content) or self._stored_before.get(content)
        self._stored[content] = twin or path
        self._submit(path, twin or (array.copy() if contiguous is array else contiguous))
        return name

    def drain(self) -> None:
        """Wait until every file is on disk."""
        with self._changed:
            self._changed.wait_for(lambda: not self._working)

    def _submit(self, path: Path, source: Array | Path) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._queued_bytes < _QUEUE_BYTES)
            self._jobs.append((path, source))
            self._queued_bytes += getattr(source, "nbytes", 0)
            if not self._working:
                self._working = True
                threading.Thread(target=self._work, name="msprobe-writer").start()

    def _work(self) -> None:
        written = 0
        while True:
            with self._changed:
                self._queued_bytes -= written
                self._working = bool(self._jobs)
                self._changed.notify_all()
                if not self._working:
                    return
                path, source = self._jobs.popleft()
            try:
                self._put(path, source)
            except Exception as error:
                self._stored.clear()  # a later twin must not link to a file that is not there
                self._stored_before.clear()
                self._on_failure(path.name, error)
            written = getattr(source, "nbytes", 0)

    def _put(self, path: Path, source: Array | Path) -> None:
        path.parent.mkdir(exist_ok=True)
        if not isinstance(source, Path):
            self._write(path, source)
            return
        try:
            os.link(source, path)
        except OSError:  # the file system has no links, or no more for this file
            shutil.copyfile(source, path)
