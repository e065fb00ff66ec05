"""`SingleComparator`: a workbook for each tag that two runs saved."""

import re
import zipfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from msprobe_core.dump.run_folder import archive_folder
from msprobe_core.errors import MsprobeError
from msprobe_core.io import PathLike
from msprobe_core.io.cells import printable
from msprobe_core.numerics.dtypes import Array

_Place = tuple[int, int, int | None, int | str]
"""The step, the rank, the micro-step, and the index or key."""

_FOLDER = re.compile(r"([^/]+)/step(\d+)/rank(\d*)(?:/micro_step(\d+))?")
_HEADER = """
    step rank micro_step id shape1 shape2 相同元素百分比(%) 首个不匹配元素索引 最大绝对误差 最大相对误差
    误差在千分之一内元素占比(%) 误差在百分之一内元素占比(%)
""".split()
_CHUNK = 1 << 20


class SingleComparator:
    @classmethod
    def compare(
        cls, dir1: PathLike, dir2: PathLike, output_path: PathLike = "./msprobe_compare_output", num_processes: int = 8
    ) -> None:
        """Write `{tag}.xlsx`, and print for each tag how many of its tensors differ."""
        from msprobe_core.report.tables.xlsx import write_xlsx

        first, second = _find(Path(dir1)), _find(Path(dir2))
        tags = sorted(first.keys() | second.keys())
        _archive_workbooks(Path(output_path), tags)
        for tag in tags:
            places = sorted(
                first[tag].keys() | second[tag].keys(), key=lambda at: [str(index).zfill(12) for index in at]
            )
            with ThreadPoolExecutor(max(num_processes, 1)) as threads:
                cells = threads.map(_cells, map(first[tag].get, places), map(second[tag].get, places))
                rows = [[*place, *row] for place, row in zip(places, cells)]
            write_xlsx(Path(output_path, f"{tag}.xlsx"), {"Sheet1": [_HEADER, *rows]}, typed=True)
            differing = [row for row in rows if row[6] != 100]
            where = f", first at step {differing[0][0]} of rank {differing[0][1]}" if differing else ""
            print(printable(f"{tag}: {len(differing)} of {len(rows)} tensors differ{where}."))


def _archive_workbooks(output: Path, tags: list[str]) -> None:
    """Move those of an earlier comparison to `earlier/`, and any other whose name a tag is about to take."""
    files = [file for file in output.glob("*.xlsx") if file.stem in tags or _is_ours(file)]
    if files:
        archive = archive_folder(output, min(file.stat().st_mtime for file in files), "*")
        archive.mkdir(parents=True, exist_ok=True)
        for file in files:
            file.rename(archive / file.name)


def _is_ours(workbook: Path) -> bool:
    try:
        with zipfile.ZipFile(workbook) as book, book.open("xl/worksheets/sheet1.xml") as sheet:
            beginning = sheet.read(1 << 13)
    except (OSError, KeyError, zipfile.BadZipFile):
        return False
    return all(title.encode() in beginning for title in _HEADER)


def _find(root: Path) -> dict[str, dict[_Place, Path]]:
    found: dict[str, dict[_Place, Path]] = defaultdict(dict)
    for path in (root / "data").rglob("*.npy"):
        if match := _FOLDER.fullmatch(path.parent.relative_to(root / "data").as_posix()):
            key = path.stem.removeprefix(f"{match[1]}.") if path.stem != match[1] else "0"
            index = int(key) if re.fullmatch("0|[1-9][0-9]*", key) else key
            micro = None if match[4] is None else int(match[4])
            found[match[1]][int(match[2]), int(match[3] or 0), micro, index] = path
    if not found:
        raise MsprobeError(f"{root} holds nothing that SingleSave wrote. Give its `dump_path`.")
    return found


def _cells(*paths: Path | None) -> list[Any]:
    first, second = arrays = [None if path is None else _load(path) for path in paths]
    shapes = ["missing" if array is None else str(list(array.shape)) for array in arrays]
    if first is None or second is None or first.shape != second.shape:
        return [*shapes, 0, *[None] * 5]
    counts, largest, mismatch = np.zeros(3), np.zeros(2), None
    for start in range(0, first.size, _CHUNK):
        a, b = first.flat[start : start + _CHUNK], second.flat[start : start + _CHUNK]
        equal = (a == b) | ((a != a) & (b != b))
        with np.errstate(all="ignore"):
            a, b = (part.astype(np.result_type(part, np.float64)) for part in (a, b))
            errors = np.where(equal, 0, abs(a - b))
            shares = np.where(equal, 0, errors / np.maximum(abs(a), abs(b)))
        counts += equal.sum(), (shares <= 0.001).sum(), (shares <= 0.01).sum()
        largest = np.maximum(largest, [errors.max(), shares.max()])
        if mismatch is None and not equal.all():
            mismatch = start + int(equal.argmin())
    same, *within = (counts / first.size * 100).tolist() if first.size else [100] * 3
    return [*shapes, same, mismatch, *largest.tolist(), *within]


def _load(path: Path) -> Array:
    try:
        array = np.load(path, mmap_mode="r", allow_pickle=False)
        return array.astype(array.dtype if array.dtype.kind in "biufc" else np.float64, copy=False)
    except (ValueError, EOFError, TypeError) as error:
        raise MsprobeError(f"{path} is not a saved tensor ({error}). Copy it again.") from None
