"""The monitor's CSV files, `{type}_{first step}-{last step}.csv`: writing them, and reading them back."""

import io
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache, partial
from pathlib import Path

from msprobe_core.io.cells import from_text
from msprobe_core.io.tables import quoted
from msprobe_core.monitor.alerts.anomalies import is_communication
from msprobe_core.monitor.config import FEATURES, OPS
from msprobe_core.monitor.output.appending import append
from msprobe_core.monitor.output.rows import Cells, MonitorRow, number, parse_rows, whole_number
from msprobe_core.monitor.sampling.samples import Sample
from msprobe_core.numerics.grouping import grouped

MAIN_TYPES = "actv actv_grad grad_unreduced grad_reduced exp_avg exp_avg_sq param_origin param_updated".split()
TYPES = (*MAIN_TYPES, "update", "ratio", *FEATURES, "other")

_TYPE_OF_KIND = {"acc_grad": "grad_unreduced", "pre_grad": "grad_unreduced", "post_grad": "grad_reduced"}
_FILE = re.compile(r"(\w+?)_(\d+)-\d+\.csv", re.IGNORECASE)
_KEYS = ("vpp_stage", "name", "step")


def type_of(kind: str) -> str:
    """The file that holds samples of this kind."""
    return kind if kind in TYPES else _TYPE_OF_KIND.get(kind, "other")


class CsvWriter:
    def __init__(self, folder: Path, steps_per_file: int, digits: int | None) -> None:
        self._folder = folder
        self._span = steps_per_file
        self._digits = digits
        self._current: dict[str, tuple[int, bytes, Path]] = {}

    def write(self, step: int, samples: Iterable[Sample]) -> None:
        for table, rows in grouped(samples, lambda sample: type_of(sample.kind)).items():
            ops = list(dict.fromkeys(op for row in rows for op in row.ops)) if table == "other" else rows[0].ops
            has_form = table not in FEATURES
            columns = [*_KEYS, *ops] if rows[0].micro is None else [*_KEYS, "micro_step", *ops]
            if has_form:
                columns += ["shape", "dtype"]
            header = f"{','.join(columns)}\n".encode()
            text = "".join(self._lines(step, rows, ops, has_form))
            append(self._path(table, step, header), text.encode(errors="replace"), opening=header)

    def _lines(self, step: int, rows: list[Sample], ops: Sequence[str], has_form: bool) -> Iterator[str]:
        digits = self._digits
        for row in rows:
            when = step if row.micro is None else f"{step},{row.micro}"
            values = [row.values.get(op, math.nan) for op in ops]
            if digits is not None:
                values = [round(value, digits) for value in values]
            numbers = ",".join(map(repr, values))
            form = _form(row.shape, row.dtype) if has_form else ""
            yield f"{row.stage},{_name_cell(row.kind, row.name)},{when},{numbers}{form}\n"

    def _path(self, table: str, step: int, header: bytes) -> Path:
        """Rows never go under another header, as they would after `ops` was edited."""
        first = step - step % self._span
        if self._current.get(table, ())[:2] != (first, header):
            path = self._folder / f"{table}_{first}-{first + self._span - 1}.csv"
            if path.exists() and not _can_continue(path, header):
                path = path.with_name(f"{table}_{step}-{first + self._span - 1}.csv")
                while path.exists():
                    path = path.with_name(path.name.replace(f"{table}_", f"{table}_0", 1))
            self._current[table] = first, header, path
        return self._current[table][2]


@lru_cache(maxsize=1 << 16)
def _name_cell(kind: str, name: str) -> str:
    return quoted(f"{name}.{kind}" if is_communication(kind) else name)


@lru_cache(maxsize=1 << 10)
def _form(shape: tuple[int, ...] | None, dtype: str | None) -> str:
    return ",nan,nan" if shape is None else f",{quoted(str(list(shape)))},{dtype}"


def _can_continue(path: Path, header: bytes) -> bool:
    with path.open("rb") as file:
        return file.readline() == header and file.seek(-1, io.SEEK_END) > 0 and file.read() == b"\n"


def find_tables(folder: Path) -> dict[str, list[Path]]:
    """The folder's CSV files by type, in the order of their steps."""
    found = [(match, path) for path in folder.iterdir() if (match := _FILE.fullmatch(path.name))]
    tables: dict[str, list[Path]] = {}
    for match, path in sorted(found, key=lambda pair: (int(pair[0][2]), len(pair[1].name))):
        tables.setdefault(match[1].lower(), []).append(path)
    return tables


def read_rows(path: Path) -> Iterator[MonitorRow]:
    table = path.name.lower()
    # mindstudio-probe writes some rows of `other` in the wrong columns.
    rows = parse_rows(path, _KEYS, partial(_row, table.startswith(FEATURES)), is_scrambled=table.startswith("other"))
    return (row for _, row in rows)


def _row(has_features: bool, cells: Cells) -> MonitorRow:
    ops = [op for op in cells if op in OPS or (has_features and op not in (*_KEYS, "micro_step", "shape", "dtype", ""))]
    is_tensor = (cells.get("shape"), cells.get("dtype")) != ("nan", "nan")
    micro = whole_number(cells, "micro_step") if "micro_step" in cells else None
    values = {op: number(cells, op) for op in ops if is_tensor}
    stage, step = whole_number(cells, "vpp_stage"), whole_number(cells, "step")
    is_empty = "0" in re.findall(r"\d+", cells.get("shape", ""))
    return MonitorRow(stage, from_text(cells["name"]), step, micro, values, is_empty)
