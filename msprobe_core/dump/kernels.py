"""Read MindSpore's own dump of kernels (level L2) as if it were records.

It lies in `rank_{r}/{net}/{graph}/{iteration}/`, with one file for each tensor or one table of statistics. An iteration
is a step, and the graphs that ran in it are read together.
"""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from msgspec.structs import replace

from msprobe_core.dump.entries import NO_STATISTICS, STATISTICS, Entry, add_summary
from msprobe_core.dump.parser import Parser, as_read
from msprobe_core.dump.records import Call, Dump, Header, Leaf
from msprobe_core.dump.tensors.store import read_npy
from msprobe_core.io.text import read_text
from msprobe_core.numerics.dtypes import Array
from msprobe_core.numerics.summary import summarise

KERNEL_CONFIG = "kernel_config_{rank}.json"

_RANK = re.compile(r"rank_(\d+)")
_FILE = re.compile(r"([^.]+)\.(.+)\.\d+\.\d+\.(\d+)\.(input|output)\.(\d+)\.[^.]+(?:\.([^.]+))?\.npy")
_TABLE = "statistic.csv"
_COLUMNS = dict(zip(STATISTICS, ("Max Value", "Min Value", "Avg Value", "L2Norm Value")))
_NEXT_CELL = re.compile(r"_*[^_/]+[_/](.*)")


class _Tensor(NamedTuple):
    time: int
    kind: str
    kernel: str
    side: str
    slot: int
    entry: Entry


@dataclass
class KernelDump(Dump):
    files: dict[str, Path] = field(default_factory=dict)

    def load(self, leaf: Leaf) -> Array:
        return _read(self.files[leaf.data_name])


def kernel_folder(dump_path: Path, rank: int) -> Path:
    return dump_path / f"rank_{rank}"


def find_iterations(path: Path) -> list[tuple[int, int, Path]]:
    """The step, the rank and one folder of each iteration under a dump's root, a rank's folder or a folder below."""
    path = path.absolute()
    levels = ("rank_*", "*", "*", "*")
    depth = next((up for up, folder in enumerate([path, *path.parents][:4], 1) if _RANK.fullmatch(folder.name)), 0)
    folders = path.glob("/".join(levels[depth:])) if levels[depth:] else [path]
    found: dict[tuple[int, int], Path] = {}
    for folder in sorted(filter(is_iteration, folders)):
        found.setdefault((int(folder.name), _rank(folder)), folder)
    return [(step, rank, folder) for (step, rank), folder in found.items()]


def is_iteration(folder: Path) -> bool:
    parts = folder.parts
    named = len(parts) > 3 and parts[-1].isdigit() and parts[-2].isdigit() and _RANK.fullmatch(parts[-4])
    return bool(named) and folder.is_dir()


def read_iteration(folder: Path) -> Dump:
    """The kernels of all graphs in the iteration that `folder` belongs to, in the order in which they ran."""
    header = Header(framework="mindspore", task="statistics", level="L2", step=int(folder.name), rank=_rank(folder))
    dump, parser = KernelDump(folder, header, []), Parser()
    graphs = sorted(folder.parent.parent.glob(f"*/{folder.name}"))
    tensors = [tensor for graph in graphs for tensor in (*_from_files(graph, dump), *_from_table(graph, dump))]
    if dump.files:
        dump.header = replace(header, task="tensor")
    counts: Counter[str] = Counter()
    origins: dict[Any, str] = {}
    for kernel in _kernels(sorted(tensors, key=lambda tensor: tensor[:5])):
        kind = kernel[0].kind
        name = f"Kernel.{kind}.{counts[kind]}.forward"
        counts[kind] += 1
        call = Call.of(name, parser.record(name, _body(name, kernel, origins)))
        call.index = len(dump.calls)
        dump.calls.append(call)
    return dump


def _rank(iteration: Path) -> int:
    return int(iteration.parts[-4].removeprefix("rank_"))


def _from_files(graph: Path, dump: KernelDump) -> Iterator[_Tensor]:
    for path in graph.iterdir():
        # The weights and constants of a graph have files of their own, and are also the inputs of its kernels.
        if (match := _FILE.fullmatch(path.name)) is None or match[1] in ("Parameter", "Constant"):
            continue
        try:
            array = _read(path)
            entry = {"type": "mindspore.Tensor", "dtype": match[6] or array.dtype.name, "shape": list(array.shape)}
            entry.update(_statistics(array) if array.size else NO_STATISTICS)
        except (OSError, ValueError, TypeError) as error:
            dump.problems.append(f"{path.name} cannot be read: {error}")
            continue
        entry["data_name"] = path.name
        dump.files[path.name] = path
        yield _Tensor(int(match[3]), match[1], match[2], match[4], int(match[5]), entry)


def _read(path: Path) -> Array:
    if path.is_symlink():
        raise ValueError("it is a link")
    return read_npy(path)


def _statistics(array: Array) -> Entry:
    """As they stand in a dump.json that has been read."""
    entry = {"shape": array.shape}
    add_summary(entry, summarise(array), array.dtype.name)
    del entry["shape"]
    return as_read(entry)


def _from_table(graph: Path, dump: Dump) -> list[_Tensor]:
    if not (graph / _TABLE).is_file():
        return []
    try:
        return [_from_row(row) for row in csv.DictReader(read_text(graph / _TABLE).splitlines())]
    except (KeyError, TypeError, ValueError, csv.Error) as error:
        dump.problems.append(f"{graph / _TABLE} is damaged ({error!r})")
        return []


def _from_row(row: dict[str, str]) -> _Tensor:
    shape = [int(size) for size in re.findall(r"\d+", row["Shape"])]
    entry: Entry = {"type": "mindspore.Tensor", "dtype": row["Data Type"], "shape": shape}
    for key, column in _COLUMNS.items():
        text = (row.get(column) or "null").lower()
        entry[key] = None if text == "null" else float(text == "true" if text in ("true", "false") else text)
    return _Tensor(int(row["Timestamp"]), row["Op Type"], row["Op Name"], row["IO"], int(row["Slot"]), entry)


def _kernels(tensors: list[_Tensor]) -> list[list[_Tensor]]:
    """Group the tensors by the run of a kernel. One in a loop runs again when a slot of it comes a second time."""
    runs: list[list[_Tensor]] = []
    latest: dict[str, list[_Tensor]] = {}
    for tensor in tensors:
        run = latest.get(tensor.kernel)
        if run is None or any((known.side, known.slot) == (tensor.side, tensor.slot) for known in run):
            run = latest[tensor.kernel] = []
            runs.append(run)
        run.append(tensor)
    return runs


def _body(record: str, kernel: list[_Tensor], origins: dict[Any, str]) -> Entry:
    """The files do not say which kernel made an input, so equal content stands for that."""
    body: Entry = {"module": _module(kernel[0].kernel), "kernel": kernel[0].kernel}
    for side, key in (("input", "input_args"), ("output", "output")):
        slots = {tensor.slot: tensor.entry for tensor in kernel if tensor.side == side}
        entries: list[Entry | None] = [slots.get(slot) for slot in range(max(slots, default=-1) + 1)]
        for slot, entry in slots.items():
            content = (*entry["shape"], entry.get("fingerprint"), *(str(entry[name]) for name in STATISTICS))
            if side == "input" and not entry["shape"] and content not in origins and entry["Max"] is not None:
                # A kernel takes its settings, such as an axis or an epsilon, as scalars that no kernel made.
                entries[slot] = {"type": type(entry["Max"]).__name__, "value": entry["Max"]}
                continue
            if side == "output" or content not in origins:
                origins[content] = f"{record}.{side}.{slot}"
            entry["origin"] = origins[content]
        body[key] = entries
    return body


def _module(kernel: str) -> str:
    """`Default_blocks-CellList_0-Block_ln_1-LayerNorm_LayerNorm-op0` runs in `blocks.0.ln_1`."""
    first, *scopes = re.split(r"Default[_/]", kernel)[-1].split("-")[:-1] or [""]
    names = [first, *(match[1] for scope in scopes if (match := _NEXT_CELL.fullmatch(scope)))]
    return ".".join(names[:-1])
