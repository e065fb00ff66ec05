"""TensorBoard's event files, written with the `tensorboard` package alone."""

import io
import os
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from msprobe_core.errors import MsprobeError
from msprobe_core.monitor.output.appending import append
from msprobe_core.monitor.sampling.samples import Sample

_LARGEST_FLOAT32 = 3.4028234e38


def require_tensorboard() -> tuple[Any, Any]:
    """TensorBoard's classes for an event and for framing it."""
    try:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter
    except ImportError:
        raise MsprobeError("Event files need TensorBoard. Run: pip install tensorboard") from None
    return Event, RecordWriter


class EventFile:
    """Each step is on the disk when `add` returns. There is no thread and no queue."""

    def __init__(self, folder: Path) -> None:
        self._event, self._framing = require_tensorboard()
        self._path = folder / f"events.out.tfevents.{time.time():.6f}.msprobe.{os.getpid()}"
        self._opening = self._framed(self._event(wall_time=time.time(), file_version="brain.Event:2"))

    def add(self, step: int, scalars: Iterable[tuple[str, float]]) -> None:
        event = self._event(wall_time=time.time(), step=step)
        for tag, value in scalars:
            event.summary.value.add(
                tag=tag, simple_value=value * float("inf") if abs(value) > _LARGEST_FLOAT32 else value
            )
        append(self._path, self._framed(event), opening=self._opening)

    def _framed(self, event: Any) -> bytes:
        buffer = io.BytesIO()
        self._framing(buffer).write(event.SerializeToString())
        return buffer.getvalue()


class TensorBoardWriter:
    def __init__(self, folder: Path, rank: int) -> None:
        self._file = EventFile(folder)
        self._rank = rank

    def write(self, step: int, samples: Iterable[Sample]) -> None:
        measured = (sample for sample in samples if sample.summary is not None or sample.derived)
        tagged = ((sample.tag(self._rank), sample.values) for sample in measured)
        self._file.add(step, ((f"{tag}_{op}", value) for tag, values in tagged for op, value in values.items()))
