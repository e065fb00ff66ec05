"""The file of the task `trace`: a few numbers for each weight and step, appended as a run goes (dump-format.md)."""

import os
import struct
import zlib
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import msgspec
import numpy as np

from msprobe_core.errors import MsprobeError
from msprobe_core.numerics.dtypes import Array

FORMAT = 1
WEIGHT, UPDATE, GRADIENT, FIRST_STATE = range(4)
"""The places of a weight's readings in a step. Each reading is sixteen projections and then the norm."""
READING = 17
STORED = np.dtype("<f4")

_FRAME = struct.Struct("<cII")  # the kind of a record, its length and its CRC-32


class TracedWeight(msgspec.Struct, array_like=True, frozen=True):
    name: str
    shape: tuple[int, ...]
    dtype: str
    group: int
    """Its place in the step's `settings`."""


class TraceHeader(msgspec.Struct, kw_only=True):
    """Describes the steps that follow it."""

    format: int = FORMAT
    framework: str
    script: str
    started: float
    environment: dict[str, Any]
    roundoff: float
    """Of the coarsest dtype that the run computes in."""
    continuity: Literal["smooth", "nonsmooth", "jumps"]
    """Whether the model has ops whose gradient jumps, as ReLU's does, or whose result jumps, as a router's does."""
    weights: list[TracedWeight]
    states: list[str]


class TracedInput(msgspec.Struct, array_like=True):
    """A tensor that the model was called with: a checksum of integers, or else a reading."""

    shape: tuple[int, ...]
    checksum: int | None
    reading: bytes


class TracedStep(msgspec.Struct, kw_only=True):
    loss: float | None
    batch: list[TracedInput]
    settings: list[dict[str, Any]]
    """Of each group of the optimizers that stepped. Empty if none did."""
    scaled: bool
    """Whether a loss scaler was at work, which skips a step that overflows."""
    lost: bool
    """Whether some of the step could not be read."""
    readings: bytes
    removed_dropout: list[float] | None = None
    """If dropout is switched off, the rates at which it would have run. A model in evaluation mode has none."""


def trace_file(dump_path: Path, rank: int) -> Path:
    return dump_path / "trace" / f"rank{rank}" / "trace.bin"


def find_traces(path: Path) -> dict[int, Path]:
    """By rank. `path` is a dump, its folder `trace`, a rank's folder or the file."""
    patterns = "trace/rank*/trace.bin", "rank*/trace.bin", "trace.bin"
    files = [path] if path.name == "trace.bin" and path.is_file() else [f for p in patterns for f in path.glob(p)]
    ranks = (file.absolute().parent.name.removeprefix("rank") for file in files)
    return dict(sorted((int(rank) if rank.isdecimal() else 0, file) for rank, file in zip(ranks, files)))


class TraceWriter:
    """A step is one write, so that a reader or a kill meets at most one record that is cut short."""

    def __init__(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self._path = path
        self._header: TraceHeader | None = None

    def add(self, header: TraceHeader, number: int, step: TracedStep) -> None:
        opening = b"" if header == self._header else _framed(b"H", msgspec.msgpack.encode(header))
        self._append(opening + _framed(b"S", number.to_bytes(8, "little") + msgspec.msgpack.encode(step)))
        self._header = header

    def end(self) -> None:
        self._append(_framed(b"E", b""))

    def _append(self, records: bytes) -> None:
        with self._path.open("ab") as file:
            file.write(records)


def _framed(kind: bytes, body: bytes) -> bytes:
    return _FRAME.pack(kind, len(body), zlib.crc32(body)) + body


class StepOfTrace:
    """A step with the header that describes it."""

    def __init__(self, number: int, header: TraceHeader, held: TracedStep) -> None:
        self.number, self.header, self.held = number, header, held
        shape = len(header.weights), FIRST_STATE + len(header.states), READING
        self._stored = np.frombuffer(held.readings, STORED).reshape(shape)

    @cached_property
    def readings(self) -> Array:
        """By weight and place."""
        return self._stored.astype(np.float64)

    @property
    def signature(self) -> Array:
        """The sum of the weights' projections, which depends on neither their names nor their order."""
        return np.asarray(self._stored[:, WEIGHT, :-1].sum(axis=0, dtype=np.float64))


class TraceReader:
    """Knows where each step lies that was whole when it was made, and reads one at a time."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.headers: list[TraceHeader] = []
        self.places: dict[int, tuple[int, TraceHeader]] = {}
        """By the step's number, in ascending order."""
        self.has_ended = False
        self._file = path.open("rb", buffering=0)
        try:
            self._scan()
        except MsprobeError:
            self.close()
            raise

    def close(self) -> None:
        self._file.close()

    def read(self, number: int) -> StepOfTrace:
        offset, header = self.places[number]
        try:
            return StepOfTrace(number, header, msgspec.msgpack.decode(self._body(offset)[8:], type=TracedStep))
        except (msgspec.DecodeError, ValueError):
            raise self._damaged(offset) from None

    def _scan(self) -> None:
        offset, size, header = 0, self.path.stat().st_size, None
        while offset + _FRAME.size <= size:
            opening = os.pread(self._file.fileno(), _FRAME.size + 8, offset)
            kind, length, _ = _FRAME.unpack_from(opening)
            if kind not in (b"H", b"S", b"E"):
                raise self._damaged(offset)
            if offset + _FRAME.size + length > size:
                break
            self.has_ended = kind == b"E"
            if kind == b"H":
                header = self._header(offset)
            elif kind == b"S":
                if header is None:
                    raise self._damaged(offset)
                number = int.from_bytes(opening[_FRAME.size :], "little")
                while self.places and next(reversed(self.places)) >= number:  # the run went back to a checkpoint
                    self.places.popitem()
                self.places[number] = offset, header
            offset += _FRAME.size + length

    def _header(self, offset: int) -> TraceHeader:
        """Equal headers are one object."""
        try:
            fields = msgspec.msgpack.decode(self._body(offset), type=dict)
            if fields.get("format") != FORMAT:
                raise MsprobeError(f"{self.path} was written by a newer msprobe. Upgrade this one.")
            header = msgspec.convert(fields, TraceHeader)
        except msgspec.MsgspecError:
            raise self._damaged(offset) from None
        if header not in self.headers:
            self.headers.append(header)
        return self.headers[self.headers.index(header)]

    def _body(self, offset: int) -> bytes:
        _, length, checksum = _FRAME.unpack(os.pread(self._file.fileno(), _FRAME.size, offset))
        body = os.pread(self._file.fileno(), length, offset + _FRAME.size)
        if zlib.crc32(body) != checksum:
            raise self._damaged(offset)
        return body

    def _damaged(self, offset: int) -> MsprobeError:
        return MsprobeError(f"{self.path} is damaged at byte {offset:,}. Copy it again, or trace the run again.")
