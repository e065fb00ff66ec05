"""How many processes a comparison is worth."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import accumulate
from pathlib import Path

from msprobe_core.compare.align.jobs import Job
from msprobe_core.dump.tensors.store import TENSOR_FOLDER
from msprobe_core.workflow.processes import usable_cores

_WORTH_A_FORK = 1 << 20  # bytes of JSON, which take about as long to diagnose as a large process takes to fork
_TENSOR_BYTES = 100  # bytes of tensors that take as long to compare as one byte of JSON
_MEMORY_PER_BYTE = 25  # bytes of memory for each byte of the target's JSON: both dumps as objects, and their diagnosis


def count_workers(jobs: Sequence[Job], asked: int | None) -> int:
    """One for each core, as far as the free memory goes; one in all for small dumps."""
    cores = usable_cores()
    if asked is not None:
        return asked if cores > 1 else 1
    if not any(work > _WORTH_A_FORK for work in accumulate(_work(jobs))):
        return 1
    largest = max(_size(job.target.path) for job in jobs)
    return max(1, min(cores, _free_memory() // (_MEMORY_PER_BYTE * largest + 1)))


def _work(jobs: Sequence[Job]) -> Iterator[int]:
    for job in jobs:
        yield _size(job.target.path)
        with suppress(OSError), os.scandir(job.target.path.with_name(TENSOR_FOLDER)) as files:
            yield from (file.stat().st_size // _TENSOR_BYTES for file in files)


def _size(path: Path) -> int:
    return path.stat().st_size if path.is_file() else 0


def _free_memory() -> int:
    with suppress(OSError):
        if available := re.search(r"MemAvailable:\s*(\d+)", Path("/proc/meminfo").read_text()):
            return int(available[1]) << 10
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
