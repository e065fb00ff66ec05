"""The built-in tasks: statistics, tensor, structure and overflow_check."""

import builtins
import logging
import zlib
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np

from msprobe_core.dump.entries import Entry, number
from msprobe_core.dump.locations import find_dumps
from msprobe_core.dump.parser import Parser, as_read
from msprobe_core.dump.reader import read_dump
from msprobe_core.dump.records import Call
from msprobe_core.numerics.dtypes import Array
from msprobe_core.record.collectors import Collector, Context, LiveRecord
from msprobe_core.record.config import TaskOptions
from msprobe_core.record.values.readings import UNSET
from msprobe_core.record.values.slicing import Slice

log = logging.getLogger("msprobe")


class StatisticsOptions(TaskOptions, kw_only=True):
    summary_mode: builtins.list[str] = []
    tensor_list: builtins.list[str] = []
    slice: builtins.list[Slice] = []
    request_id: str | None = None
    # Read only by a framework's own kernel dump, at level L2.
    file_format: Literal["npy", "bin"] = "npy"
    device: Literal["host", "device"] = "host"
    precision: Literal["high", "low"] = "high"

    def __post_init__(self) -> None:
        super().__post_init__()
        self.summary_mode = [mode.lower() for mode in self.summary_mode]
        for mode in self.summary_mode:
            of_kernels = mode in ("max", "min", "mean", "l2norm", "hash") or mode.endswith("count")
            if mode not in ("statistics", "md5", "xor") and not of_kernels:
                raise ValueError(f"summary_mode cannot be {mode!r}. The choices are statistics, md5, xor")


class TensorOptions(StatisticsOptions, kw_only=True):
    bench_path: str = ""
    diff_nums: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_limit("diff_nums", self.diff_nums)
        if (self.slice or self.request_id) and (self.bench_path or getattr(self, "online_run_ut", False)):
            raise ValueError("`bench_path` and `online_run_ut` need whole tensors. Remove `slice` and `request_id`")
        if self.bench_path and "md5" not in self.summary_mode:
            raise ValueError('`bench_path` compares checksums: add "summary_mode": "md5"')


class OverflowOptions(TaskOptions, kw_only=True):
    overflow_nums: int = 1
    check_mode: Literal["all", "aicore", "atomic"] = "all"  # mindstudio-probe's; accepted and not read

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_limit("overflow_nums", self.overflow_nums)


def _check_limit(key: str, limit: int) -> None:
    if limit < -1 or limit == 0:
        raise ValueError(f"{key} must be a positive number, or -1 for no limit")


def checksum(array: Array, mode: str) -> Any:
    """mindstudio-probe's `md5`, a CRC-32, or its `xor` of 64-bit words, where a lone float stands for itself."""
    if mode == "xor" and not array.ndim and "float" in array.dtype.name:
        return number(float(array))
    raw = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    if mode == "md5":
        return f"{zlib.crc32(raw.data):08x}"
    whole = raw.size // 8 * 8
    tail = int.from_bytes(raw[whole:].tobytes(), "little")
    return f"0x{int(np.bitwise_xor.reduce(raw[:whole].view('<u8'))) ^ tail:016x}"


class StatisticsTask(Collector):
    """Summaries, checksums on request, and the tensors of the records in `tensor_list`."""

    Options: ClassVar[type[TaskOptions]] = StatisticsOptions
    wants_sketches = True
    wants_extra_frames = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._checksum = next((mode for mode in ("md5", "xor") if mode in self.options.summary_mode), None)
        does_more = self._checksum or self.options.tensor_list or context.slicer.is_needed
        self.only_summarises = type(self) is StatisticsTask and not does_more

    def saves(self, record: LiveRecord) -> bool:
        return any(word in record.name for word in self.options.tensor_list) if self.options.tensor_list else False

    def tensor(self, record: LiveRecord, tensor: Any, row: str, produced: bool) -> Entry:
        whole, slicer = tensor, self.context.slicer
        if slicer.is_needed:
            tensor = slicer.cut(record.name, record.body, record.api, whole, row[len(record.name) + 1 :])
        entry = self.context.values.entry(whole, row, produced, produced and record.allocates, record.sketched, tensor)
        saves = self.saves(record)
        if not (saves or self._checksum) or (array := self.context.hooks.tensors.to_numpy(tensor)) is None:
            return entry
        entry = self.context.values.copy(entry)
        if self._checksum and UNSET not in entry:
            # The checksum is of the bytes that the tensor's file has, and .npy files hold bfloat16 as float32.
            widen = self.context.hooks.tensors.file_suffix == ".npy" and array.dtype.name == "bfloat16"
            entry["md5"] = checksum(array.astype(np.float32) if widen else array, self._checksum)
        if saves and UNSET not in entry:
            entry["data_name"] = self.context.store.save(row, array)
        return entry


class TensorTask(StatisticsTask):
    """Every tensor. With `bench_path`, only those of calls that turn that dump's inputs into other outputs."""

    Options: ClassVar[type[TaskOptions]] = TensorOptions
    saves_weights = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._bench = find_dumps(Path(self.options.bench_path)) if self.options.bench_path else []
        self._expected: dict[str, Call] = {}
        self._differences = 0

    def begin_step(self, step: int) -> None:
        super().begin_step(step)
        paths = [place.path for place in self._bench if (place.step, place.rank) == (step, self.context.rank)]
        self._expected = {call.name: call for path in paths for call in read_dump(path).calls}
        if self._bench and not paths:
            log.warning("msprobe: `bench_path` has no step %d of rank %d to compare with.", step, self.context.rank)

    def saves(self, record: LiveRecord) -> bool:
        return not self._bench

    def tensor(self, record: LiveRecord, tensor: Any, row: str, produced: bool) -> Entry:
        entry = super().tensor(record, tensor, row, produced)
        searching = record.name in self._expected and self._differences != self.options.diff_nums
        return self.hold(record, tensor, row, entry) if searching else entry

    def keep(self, record: LiveRecord) -> bool:
        if record.held and self._departs(record, self._expected[record.name]):
            self._differences += 1
            self.save_held(record)
        return True

    @staticmethod
    def _departs(record: LiveRecord, expected: Call) -> bool:
        call = Call.of(record.name, Parser().record(record.name, as_read(record.body)))
        sums = {leaf.path: leaf.md5 for leaf in expected.leaves}
        differing = {leaf.section for leaf in call.leaves if sums.get(leaf.path) not in (None, leaf.md5)}
        return bool(differing) and differing <= {"output", "buffers_after"}


class StructureTask(Collector):
    """The hierarchy of calls and nothing else."""

    wants_data = False


class OverflowCheckTask(Collector):
    """The records and tensors of the first calls that meet NaN or Inf."""

    Options: ClassVar[type[TaskOptions]] = OverflowOptions

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._found = 0

    def tensor(self, record: LiveRecord, tensor: Any, row: str, produced: bool) -> Entry:
        return self.hold(record, tensor, row, super().tensor(record, tensor, row, produced))

    def keep(self, record: LiveRecord) -> bool:
        self.context.values.resolve()
        if self.finished or not any("nonfinite" in entry for _, entry, _ in record.held):
            return False
        log.warning("msprobe: NaN or Inf in %s at step %d.", record.name, self.step)
        self.save_held(record)
        self._found += 1
        self.finished = self._found == self.options.overflow_nums
        return True
