"""How many processes a comparison is worth, and whether the memory suffices."""

import logging
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import accumulate
from pathlib import Path

from msprobe_core.compare.align.jobs import Job
from msprobe_core.dump.tensors.store import TENSOR_FOLDER
from msprobe_core.workflow.processes import usable_cores

log = logging.getLogger("msprobe")

_WORTH_A_FORK = 1 << 20  # bytes of JSON, which take about as long to diagnose as a large process takes to fork
_TENSOR_BYTES = 100  # bytes of tensors that take as long to compare as one byte of JSON
_MEMORY_PER_BYTE = 2  # for each byte of a dump's JSON: its objects, and its share of the diagnosis
_MEMORY_PER_INDENTED_BYTE = 4  # mindstudio-probe's text is read whole, and its records share less
_CGROUP = Path("/sys/fs/cgroup/memory.max")


def count_workers(jobs: Sequence[Job], asked: int | None) -> int:
    """One for each core, as far as the free memory goes; one in all for small dumps. Warns if even those do not fit."""
    cores, free = usable_cores(), free_memory()
    each = max(sum(_memory(place.path) for place in job[:4] if place) for job in jobs) + 1
    if asked is not None:
        workers = asked if cores > 1 else 1
    elif any(work > _WORTH_A_FORK for work in accumulate(_work(jobs))):
        workers = max(1, min(cores, free // each))
    else:
        workers = 1
    if (needed := each * min(workers, len(jobs))) > free:
        remedy = (
            "Give fewer --workers"
            if each <= free
            else "Compare on a larger machine or with --scheduler, or record less: level L0, fewer micro-batches,"
            " or a `scope` or `list`"
        )
        log.warning(
            "msprobe: this needs about %.1f GB of memory, and %.1f GB is free. %s.", needed / 1e9, free / 1e9, remedy
        )
    return workers


def _memory(path: Path) -> int:
    if not path.is_file():
        return 0
    with suppress(OSError), path.open("rb") as file:
        return _size(path) * (_MEMORY_PER_BYTE if file.read(2) == b'{"' else _MEMORY_PER_INDENTED_BYTE)
    return 0


def _work(jobs: Sequence[Job]) -> Iterator[int]:
    for job in jobs:
        yield _size(job.target.path)
        with suppress(OSError), os.scandir(job.target.path.with_name(TENSOR_FOLDER)) as files:
            yield from (file.stat().st_size // _TENSOR_BYTES for file in files)


def _size(path: Path) -> int:
    return path.stat().st_size if path.is_file() else 0


def free_memory() -> int:
    """In a container, no more than its limit."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    with suppress(OSError):
        limits += [int(kb) << 10 for kb in re.findall(r"MemAvailable:\s*(\d+)", Path("/proc/meminfo").read_text())]
    with suppress(OSError, ValueError):
        limits.append(int(_CGROUP.read_text()))
    return min(limits)
