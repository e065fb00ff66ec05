"""Put the metrics of chosen APIs from the tables of several ranks side by side."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from zipfile import BadZipFile

from msprobe_core.errors import MsprobeError, did_you_mean
from msprobe_core.io.cells import as_text, from_text
from msprobe_core.io.settings import choose
from msprobe_core.io.tables import parse_table
from msprobe_core.io.text import read_text
from msprobe_core.report.tables.columns import ABSENT, METRICS

_TABLE = re.compile(r"compare_result(?:_step(\d+))?_rank(\d+)(?:-rank\d+)?_(\d+)\.(csv|xlsx)", re.I)
_NAME = "NPU Name"
_NOT_COMPUTED = ("", "n/a", "nan", "unsupported", "shape unmatched")
_KNOWN = {name.lower(): name for names in (*METRICS.values(), [_NAME, "NPU max", "Bench max"]) for name in names}

Row = dict[str, str]


def find_tables(folder: Path) -> dict[tuple[int, int], Path]:
    """The newest table of each step and rank; the step is -1 where the names have none."""
    if not folder.is_dir():
        raise MsprobeError(f"{folder} is not a folder. Give the output folder of `msprobe compare`.")
    matches = [(match, path) for path in folder.iterdir() if (match := _TABLE.fullmatch(path.name))]
    matches.sort(key=lambda found: (int(found[0][3]), found[0][4].lower() == "csv"))
    tables = {(int(match[1] or -1), int(match[2])): path for match, path in matches}
    if len({rank for _, rank in tables}) < 2:
        raise MsprobeError(
            f"{folder} does not hold the tables of two ranks or more (compare_result_rank0_*.csv or .xlsx)."
            " Compare two step folders into it first."
        )
    return dict(sorted(tables.items()))


def merge(
    tables: dict[tuple[int, int], Path], apis: Sequence[str], metrics: Sequence[str]
) -> dict[str, list[list[str]]]:
    """A sheet for each metric, with a row for each row of the APIs and a column for each rank."""
    chosen: dict[tuple[int, str], dict[int, Row]] = {}
    seen = set()
    shared: list[str] | None = None
    for (step, rank), path in tables.items():
        header, rows = _read(path)
        own = [name for name in header if any(name in names for names in METRICS.values())]
        shared = [name for name in own if shared is None or name in shared]
        if not shared:
            raise MsprobeError(f"{path} has no metric in common with the other tables. Merge those of one comparison.")
        for row in rows:
            name = from_text(row[_NAME])
            seen.add(".".join(name.split(".")[:2]))
            if any(name == api or name.startswith(f"{api}.") for api in apis):
                chosen.setdefault((step, name), {})[rank] = row
    for api in apis:
        if not any(name == api or name.startswith(f"{api}.") for _, name in chosen):
            raise MsprobeError(f"No table has a row of {api!r}.{did_you_mean(api, seen)} Check `api` in the config.")
    ranks = sorted({rank for _, rank in tables})
    with_steps = len({step for step, _ in tables}) > 1
    keys = 2 if with_steps else 1  # how many of the name and the step a row begins with
    return {
        metric: [
            [*(_NAME, "step")[:keys], *(f"rank{rank}" for rank in ranks)],
            *(
                [*(as_text(name), str(step))[:keys], *(_cell(by_rank.get(rank), metric) for rank in ranks)]
                for (step, name), by_rank in chosen.items()
            ),
        ]
        for metric in [choose(name, shared, "compare_index") for name in metrics] or shared or ()
    }


def _cell(row: Row | None, metric: str) -> str:
    if row is None:
        return ABSENT
    if row[metric].lower() in _NOT_COMPUTED and "NPU max" in row:
        return f"NPU:{row['NPU max']}  Bench:{row.get('Bench max', ABSENT)}"
    return row[metric]


def _read(path: Path) -> tuple[list[str], Iterator[Row]]:
    """The columns that matter here, whatever a spreadsheet has put above or around them."""
    lines = _from_xlsx(path) if path.suffix.lower() == ".xlsx" else iter(parse_table(read_text(path), _NAME, path))
    for line in lines:
        header = [_KNOWN.get(cell.strip().lower(), "") for cell in line]
        if _NAME in header:
            padded = ([*line, *[""] * len(header)] for line in lines if any(line))
            return header, ({name: cell.strip() for name, cell in zip(header, line) if name} for line in padded)
    raise MsprobeError(f"{path} has no column {_NAME!r}. Give the tables that `msprobe compare` wrote.")


def _from_xlsx(path: Path) -> Iterator[list[str]]:
    try:
        import openpyxl  # type: ignore[import-untyped]
    except ImportError:
        raise MsprobeError(
            f"Reading {path} needs openpyxl. Run `pip install openpyxl`, or keep the CSV files."
        ) from None
    try:
        with path.open("rb") as file:
            for sheet in openpyxl.load_workbook(file, read_only=True, data_only=True):
                yield from (["" if cell is None else str(cell) for cell in line] for line in sheet.values)
    except (BadZipFile, KeyError, SyntaxError, TypeError, ValueError) as error:
        raise MsprobeError(f"{path} is not a workbook ({error}). Copy it again.") from None
