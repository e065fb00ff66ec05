"""Read a rank's CSV files for NaN and Inf, which a run without the check `finite` has not reported itself."""

import math
from dataclasses import dataclass, field
from pathlib import Path

from msprobe_core.account import Doubt
from msprobe_core.errors import MsprobeError
from msprobe_core.monitor.alerts.anomalies import Anomaly
from msprobe_core.monitor.output.folders import RankFolder
from msprobe_core.monitor.output.rows import MonitorRow
from msprobe_core.monitor.output.tables import MAIN_TYPES, TYPES, find_tables, read_rows

_KIND_OF_TYPE = {"grad_unreduced": "acc_grad", "grad_reduced": "post_grad"}


@dataclass
class StoredTables:
    steps: set[int] = field(default_factory=set)
    nonfinite: dict[tuple[int, str], MonitorRow] = field(default_factory=dict)
    """By step and table, the first row with NaN or Inf."""
    reduced_steps: set[int] = field(default_factory=set)
    """The steps that have reduced gradients."""
    doubts: list[Doubt] = field(default_factory=list)

    @classmethod
    def read(cls, folder: RankFolder) -> "StoredTables":
        stored = cls()
        for table, paths in find_tables(folder.path).items():
            if table not in TYPES:
                continue
            masks: dict[tuple[int, str], bool] = {}
            for path in paths:
                try:
                    stored._add(table, path, masks)
                except (MsprobeError, OSError) as error:
                    stored.doubts.append(Doubt("unreadable", str(error).rstrip("."), rank=folder.rank))
        return stored

    def anomalies(self, rank: int) -> list[Anomaly]:
        return [
            Anomaly(
                rank=rank,
                step=step,
                micro_step=row.micro or 0,
                vpp_stage=max(row.stage, 0),
                call_id=MAIN_TYPES.index(table),
                tag_name=f"{max(row.stage, 0)}:{row.name}/rank{rank}/{_KIND_OF_TYPE.get(table, table)}",
                message=f"{row.name} holds NaN or Inf.",
            )
            for (step, table), row in self.nonfinite.items()
            if not self._was_discarded(step, table)
        ]

    def _was_discarded(self, step: int, table: str) -> bool:
        """Whether it is a gradient that did not reach the optimizer, as after an overflow under a loss scaler."""
        arrived_finite = step in self.reduced_steps and (step, "grad_reduced") not in self.nonfinite
        return table in ("actv_grad", "grad_unreduced") and arrived_finite

    def _add(self, table: str, path: Path, masks: dict[tuple[int, str], bool]) -> None:
        if not path.stat().st_size:
            raise MsprobeError(f"{path} is empty. Copy it again.")
        for row in read_rows(path):
            self.steps.add(row.step)
            if table == "grad_reduced":
                self.reduced_steps.add(row.step)
            values = [value for op, value in row.values.items() if op != "id"]
            has_nan = any(map(math.isnan, values)) or row.values.get("nans", 0) > 0
            has_inf = any(map(math.isinf, values))
            # A mask's -inf gives an infinite norm. Without a maximum, a mask is known by being one from the start.
            is_mask = masks.setdefault((row.stage, row.name), has_inf and not has_nan)
            if "max" in row.values:
                is_mask = math.isfinite(row.values["max"])
            is_bad = has_nan or (has_inf and not (table == "actv" and is_mask))
            if is_bad and table in MAIN_TYPES and not row.is_empty:
                self.nonfinite.setdefault((row.step, table), row)
