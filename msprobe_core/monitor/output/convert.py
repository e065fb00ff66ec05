"""Turn the monitor's CSV files into TensorBoard's event files."""

import logging
import shutil
import tempfile
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from msprobe_core.errors import MsprobeError
from msprobe_core.io import PathLike
from msprobe_core.io.settings import choose
from msprobe_core.monitor.output.events import EventFile, require_tensorboard
from msprobe_core.monitor.output.folders import find_folders, timestamp
from msprobe_core.monitor.output.tables import MAIN_TYPES, TYPES, find_tables, read_rows

log = logging.getLogger("msprobe")

_MOST_PROCESSES = 128


def csv2tensorboard_by_step(
    monitor_path: PathLike,
    time_start: str | None = None,
    time_end: str | None = None,
    process_num: int = 1,
    data_type_list: Sequence[str] | None = None,
    output_dirpath: PathLike | None = None,
) -> Path:
    """Write `rank{r}/{type}/` for the rank folders made from `time_start` to `time_end`. Returns their folder."""
    require_tensorboard()
    if type(process_num) is not int or not 1 <= process_num <= _MOST_PROCESSES:
        raise MsprobeError(f"process_num must be a whole number from 1 to {_MOST_PROCESSES}, not {process_num!r}.")
    wanted = [data_type_list] if isinstance(data_type_list, str) else data_type_list or MAIN_TYPES
    types = [choose(name, TYPES, "A data type") for name in wanted]
    root = Path(monitor_path).expanduser()
    jobs: dict[Path, list[Path]] = {}
    for folder in sorted(find_folders(root, time_start, time_end), key=lambda folder: folder.time):
        for table, paths in find_tables(folder.path).items():
            if table in types:
                jobs.setdefault(Path(f"rank{folder.rank}", table), []).extend(paths)
    if not jobs:
        raise MsprobeError(f"{root} holds no CSV files of the monitor for these times and types. Check all three.")
    output = Path(output_dirpath).expanduser() if output_dirpath else root / f"{timestamp()}-csv2tensorboard_by_step"
    output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=output.parent) as scratch:
        places = [scratch / place for place in jobs]
        if process_num == 1:
            repeats = list(map(_convert, places, jobs.values()))
        else:
            with ProcessPoolExecutor(process_num) as pool:
                repeats = list(pool.map(_convert, places, jobs.values()))
        for file in Path(scratch).glob("*/*/*"):
            target = output / file.relative_to(scratch)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.move(file, target)
    if any(repeats):
        log.warning("msprobe: some steps occur twice, as after a restart. Both are kept; the times select one run.")
    return output


def _convert(folder: Path, paths: list[Path]) -> bool:
    """Returns whether a step was repeated."""
    events, seen, repeated = EventFile(folder), set(), False
    for path in paths:
        steps: dict[int, list[tuple[str, float]]] = {}
        for row in read_rows(path):
            label = f"vp{row.stage}:{row.name}" + ("" if row.micro is None else f":micro{row.micro}")
            steps.setdefault(row.step, []).extend((f"{label}/{op}", value) for op, value in row.values.items())
        for step, scalars in steps.items():
            repeated |= step in seen or len(dict(scalars)) < len(scalars)
            seen.add(step)
            events.add(step, scalars)
    return repeated
