"""The CSV files of `TrainerMonitorV2`, `rank_{r}/{monitor}_step{first}-{last}.csv`."""

import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from msprobe_core.errors import MsprobeError
from msprobe_core.io.cells import from_text
from msprobe_core.io.tables import parse_table
from msprobe_core.io.text import read_text
from msprobe_core.monitor.alerts.anomalies import is_communication
from msprobe_core.monitor.output.tables import Row, type_of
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
_FILE = re.compile(r"rank_(\d+)/\w+_step(\d+)-\d+\.csv")


def place_of(sample: Sample) -> tuple[str, str, str]:
    """Its monitor, its `module_name` and its scope."""
    if is_communication(sample.kind):
        return "cc", f"{sample.name}.{sample.kind}", "comm"
    monitor, scope = _PLACES[sample.kind]
    if monitor == "module":
        module, _, slot = sample.name.rpartition(".")
        slot = "grad_" * (scope == "backward") + (slot.replace("_", ".") if "_" in slot else f"{slot}.0")
        return monitor, f"{re.sub(r'@[0-9]+$', '', module)}.{slot}", scope
    return monitor, sample.name + f".{scope}" * (monitor == "optimizer"), scope


def find_v2_tables(root: Path) -> list[tuple[int, Path]]:
    matches = ((_FILE.fullmatch(f"{path.parent.name}/{path.name}"), path) for path in sorted(root.glob("rank_*/*.csv")))
    return [(int(match[1]), path) for match, path in matches if match]


def read_v2_rows(path: Path) -> Iterator[tuple[str, Row]]:
    """Each with the type of file that `TrainerMon` has for it. A name that recurs in a step is the next micro-step."""
    header, *lines = parse_table(read_text(path), KEYS[0], path) or [[]]
    if not set(KEYS) <= set(header):
        raise MsprobeError(f"{path} lacks the monitor's columns {', '.join(KEYS)}. Move it out of the folder.")
    earlier: Counter[tuple[str, ...]] = Counter()
    for cells in (dict(zip(header, line)) for line in lines if len(line) >= len(header)):
        stage, step, name, scope = key = tuple(cells[title] for title in KEYS)
        earlier[key] += 1
        try:
            values: dict[str, float] = {op: float(cells[op] or "nan") for op in ALL_OPS if op in cells}
            row = Row(int(float(stage)), from_text(name), int(float(step)), earlier[key] - 1, values)
        except (ValueError, OverflowError):  # a row of units or totals
            continue
        yield _TYPES.get(scope.lower(), "other"), row
