"""The CSV files of `TrainerMonitorV2`, `rank_{r}/{monitor}_step{first}-{last}.csv`."""

import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from msprobe_core.dump.run_folder import RunFiles
from msprobe_core.io.cells import from_text
from msprobe_core.monitor.alerts.anomalies import is_communication
from msprobe_core.monitor.output.rows import Cells, MonitorRow, number, parse_rows, whole_number
from msprobe_core.monitor.output.tables import type_of
from msprobe_core.monitor.sampling.samples import Sample
from msprobe_core.monitor.v2.config import ALL_OPS

KEYS = ["vpp_stage", "step", "module_name", "scope"]
# By the kind of a sample: its monitor and its scope.
_PLACES = {
    "actv": ("module", "forward"),
    "actv_grad": ("module", "backward"),
    "acc_grad": ("weight_grad", "unreduced"),
    "pre_grad": ("weight_grad", "unreduced"),
    "post_grad": ("weight_grad", "reduced"),
    **{kind: ("optimizer", kind) for kind in ("exp_avg", "exp_avg_sq")},
    **{kind: ("param", kind) for kind in ("param_origin", "param_updated")},
}
_TYPES = {scope: type_of(kind) for kind, (_, scope) in _PLACES.items()}
FILES = RunFiles("rank_*/*.csv", r"rank_(\d+)/\w+_step\d+-\d+\.csv")


def place_of(sample: Sample) -> tuple[str, str, str]:
    """Its monitor, its `module_name` and its scope."""
    if is_communication(sample.kind):
        return "cc", f"{sample.name}.{sample.kind}", "comm"
    monitor, scope = _PLACES[sample.kind]
    if monitor == "module":
        module, _, slot = sample.name.rpartition(".")
        slot = slot.replace("_", ".") if "_" in slot else f"{slot}.0"
        if scope == "backward":
            slot = f"grad_{slot}"
        return monitor, f"{re.sub(r'@[0-9]+$', '', module)}.{slot}", scope
    return monitor, f"{sample.name}.{scope}" if monitor == "optimizer" else sample.name, scope


def find_v2_tables(root: Path) -> list[tuple[int, Path]]:
    return [(rank or 0, root / name) for name, rank in sorted(FILES.ranks(root).items())]


def read_v2_rows(path: Path) -> Iterator[tuple[str, MonitorRow]]:
    """Each with the type of file that `TrainerMon` has for it. A name that recurs in a step is the next micro-step."""
    earlier: Counter[tuple[str, ...]] = Counter()
    for cells, row in parse_rows(path, KEYS, _row):
        key = tuple(cells[title] for title in KEYS)
        yield _TYPES.get(cells["scope"].lower(), "other"), row._replace(micro=earlier[key])
        earlier[key] += 1


def _row(cells: Cells) -> MonitorRow:
    values: dict[str, float] = {op: number(cells, op) for op in ALL_OPS if op in cells}
    return MonitorRow(
        whole_number(cells, "vpp_stage"), from_text(cells["module_name"]), whole_number(cells, "step"), 0, values
    )
