"""Write points as the tables of `data2db`, or as those of the older `csv2db`."""

import math
import os
import re
import sqlite3
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from msprobe_core.database.sources import DUMP_METRICS, Point, monitor_points
from msprobe_core.errors import MsprobeError
from msprobe_core.io.atomic import replacing
from msprobe_core.io.settings import choose
from msprobe_core.monitor.config import OPS
from msprobe_core.monitor.output.folders import timestamp
from msprobe_core.monitor.output.tables import MAIN_TYPES

# SQLite would store NaN as NULL, and the plugin's JSON cannot hold an infinity.
_INFINITY, _NAN = 1e9 + 1, 1e9 + 2
_MODULE_ROW = re.compile(r"\.(forward|backward|parameters_grad)\.\d+\.(?!debug)")
_LAYER = re.compile(r"[^.]+\.\d+(?![^.])")
_NAMES = """
CREATE TABLE monitoring_targets (target_id INTEGER PRIMARY KEY AUTOINCREMENT, target_name TEXT NOT NULL,
    vpp_stage INTEGER NOT NULL, micro_step INTEGER NOT NULL DEFAULT 0, UNIQUE(target_name, vpp_stage, micro_step));
CREATE TABLE monitoring_metrics (metric_id INTEGER PRIMARY KEY AUTOINCREMENT, metric_name TEXT UNIQUE NOT NULL);
"""
_TAGS = """
CREATE TABLE monitoring_tags (tag_id INTEGER PRIMARY KEY AUTOINCREMENT, tag_name TEXT NOT NULL, category TEXT NOT NULL,
    metric_id INTEGER NOT NULL, UNIQUE(tag_name, category, metric_id));
CREATE TABLE tag_target_mapping (tag_id INTEGER NOT NULL, target_id INTEGER NOT NULL, PRIMARY KEY (tag_id, target_id));
"""


class _Database:
    """Users' names are only ever parameters. Tables and columns are named from `OPS` and the known metrics."""

    def __init__(self, connection: sqlite3.Connection, metrics: Sequence[str]) -> None:
        self.execute = connection.execute
        self.targets: dict[tuple[str, int, int], int] = {}
        self.metrics = {name: number for number, name in enumerate(metrics, 1)}
        self.ops: dict[str, dict[str, None]] = {}
        """By metric."""
        self.extent: dict[str, int] = {}
        self._columns: dict[str, set[str]] = {}

    def add(self, table: str, point: Point, **keys: int) -> int:
        """Returns the id of its target."""
        target = self.targets.setdefault((point.name, point.stage, point.micro), len(self.targets) + 1)
        keys = {"rank": point.rank, "step": point.step, "target_id": target, **keys}
        values = {op: _stored(value) for op, value in point.values.items() if op in OPS}
        if table not in self._columns:
            columns = ", ".join(f"{key} INTEGER NOT NULL" for key in keys)
            self.execute(f"CREATE TABLE {table} ({columns}, PRIMARY KEY ({', '.join(keys)})) WITHOUT ROWID")
        for op in (op for op in values if op not in self._columns.setdefault(table, set())):
            self.execute(f"ALTER TABLE {table} ADD COLUMN {op} REAL DEFAULT NULL")
            self._columns[table].add(op)
        self.insert(table, keys | values)
        self.ops.setdefault(point.metric, {}).update(dict.fromkeys(values))
        for key, extreme, value in (
            ("min_step", min, point.step),
            ("max_step", max, point.step),
            ("max_rank", max, point.rank),
        ):
            self.extent[key] = extreme(self.extent.get(key, value), value)
        return target

    def metric_id(self, name: str) -> int:
        return self.metrics.setdefault(name, len(self.metrics) + 1)

    def insert(self, table: str, row: Mapping[str, object]) -> None:
        marks = ", ".join("?" * len(row))
        self.execute(f"INSERT OR REPLACE INTO {table} ({', '.join(row)}) VALUES ({marks})", list(row.values()))


@contextmanager
def _creating(path: Path, schema: str, source: Path, metrics: Sequence[str] = ()) -> Iterator[_Database]:
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with replacing(path) as partial, closing(sqlite3.connect(partial)) as connection, connection:
            connection.executescript(f"PRAGMA journal_mode = OFF; {_NAMES}{schema}")
            yield (database := _Database(connection, metrics))
            if not database.targets:
                raise MsprobeError(f"{source} holds no statistics of floating-point tensors. Check the path.")
            targets = [(number, *target) for target, number in database.targets.items()]
            connection.executemany("INSERT INTO monitoring_targets VALUES (?, ?, ?, ?)", targets)
            connection.executemany("INSERT INTO monitoring_metrics VALUES (?2, ?1)", database.metrics.items())
    except (sqlite3.Error, OverflowError) as error:
        raise MsprobeError(f"Cannot write {path}: {error}. Check the disk and the data.") from None


def write_trends(path: Path, points: Iterable[Point], source: Path, of_dump: bool) -> None:
    with _creating(path, _TAGS, source, DUMP_METRICS * of_dump) as database:
        used: dict[tuple[int, int], str] = {}
        for point in points:
            metric = database.metric_id(point.metric)
            used[database.add("trend_data", point, metric_id=metric), metric] = point.name
        tags: dict[tuple[str, str, int], int] = {}
        for (target, metric), name in used.items():
            for tag in _dump_tags(name) if of_dump else _monitor_tags(name):
                number = tags.setdefault((*tag, metric), len(tags) + 1)
                database.insert("tag_target_mapping", {"tag_id": number, "target_id": target})
        for tag_row, number in tags.items():
            database.execute("INSERT INTO monitoring_tags VALUES (?, ?, ?, ?)", (number, *tag_row))
        usual = next(iter(database.ops.values()), {})
        row = database.extent | {name: ",".join(database.ops.get(name, usual)) for name in database.metrics}
        columns = [f"{key} {'INTEGER' if key in database.extent else 'TEXT'}" for key in row]
        database.execute(f"CREATE TABLE global_stats ({', '.join(columns or ['max_rank'])})")
        if row:
            database.insert("global_stats", row)


@dataclass
class CSV2DBConfig:
    monitor_path: str | os.PathLike[str]
    time_start: str | None = None
    time_end: str | None = None
    process_num: int = 1
    data_type_list: Sequence[str] | None = None
    output_dirpath: str | os.PathLike[str] | None = None
    step_partition: int = 500


def csv2db(config: CSV2DBConfig) -> Path:
    """Write `monitor_metrics.db`, with a table for each metric and `step_partition` steps. Returns its path."""
    root, span = Path(config.monitor_path).expanduser(), config.step_partition
    if type(span) is not int or span < 1:
        raise MsprobeError(f"step_partition must be a whole number from 1 up, not {span!r}.")
    types = [choose(name, MAIN_TYPES, "A data type") for name in config.data_type_list or MAIN_TYPES]
    path = Path(config.output_dirpath or root / f"{timestamp()}-csv2db").expanduser() / "monitor_metrics.db"
    schema = """
    CREATE TABLE metric_stats (metric_id INTEGER NOT NULL, stat_name TEXT NOT NULL, PRIMARY KEY (metric_id, stat_name));
    CREATE TABLE global_stats (stat_name TEXT PRIMARY KEY, stat_value INTEGER NOT NULL);
    """
    with _creating(path, schema, root) as database:
        for point in monitor_points(root, False, types, (config.time_start, config.time_end)):
            first = max(point.step - point.step % span, 0)
            database.add(f"metric_{database.metric_id(point.metric)}_step_{first}_{first + span - 1}", point)
        for metric, op in ((metric, op) for metric, ops in database.ops.items() for op in ops):
            database.insert("metric_stats", {"metric_id": database.metrics[metric], "stat_name": op})
        for name, value in {**database.extent, "step_partition_size": span}.items():
            database.insert("global_stats", {"stat_name": name, "stat_value": value})
    return path


def _stored(value: float | None) -> float | None:
    if value is None:
        return None
    if math.isnan(value):
        return _NAN
    if math.isinf(value):
        return math.copysign(_INFINITY, value)
    # A finite value that equals one of those marks is stored as the float next to it.
    return math.nextafter(value, 0) if value in (_INFINITY, -_INFINITY, _NAN) else value


def _dump_tags(name: str) -> list[tuple[str, str]]:
    parts = name.split(".")
    tags = [(".".join(parts[-2:]), "index")]
    if parts[0] not in ("Module", "Cell") and not _MODULE_ROW.search(name):
        return [*tags, (".".join(parts[:-2]), "function")]
    path = ".".join(parts[1:-2])
    tags += [(part, "default") for part in (parts[0], *parts[-2:-1]) if part in (parts[0], "parameters")]
    tags += [(layer, "layer") for layer in _LAYER.findall(path)]
    return tags + [(module, "module") for module in [_LAYER.sub("", path).replace("..", ".").strip(".")] if module]


def _monitor_tags(name: str) -> list[tuple[str, str]]:
    layers = [(layer, "layer") for layer in _LAYER.findall(name)]
    return layers + [(part, "module") for part in name.split(".") if not part.isdecimal()]
