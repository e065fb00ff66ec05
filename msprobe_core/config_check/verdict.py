"""The few lines that a configuration check prints."""

from dataclasses import dataclass, field
from pathlib import Path

from msprobe_core.config_check.settings import Difference
from msprobe_core.io.cells import printable

_MOST_LINES = 25
_WIDEST = 200


@dataclass
class Verdict:
    differences: list[Difference]
    result: Path
    notes: list[str] = field(default_factory=list)
    """What could not be compared."""

    @property
    def is_clear(self) -> bool:
        return not any(difference.matters for difference in self.differences)

    def __str__(self) -> str:
        lines = ["Nothing that was compared differs in a way that can change the numbers."] * self.is_clear
        for title, matters in (("Differences that can change the numbers", True), ("Other differences", False)):
            if group := [difference.text for difference in self.differences if difference.matters == matters]:
                lines += [""] * bool(lines) + [f"{title}: {len(group)}"]
                lines += [f"  {text[:_WIDEST]}" for text in group[:_MOST_LINES]]
                lines += [f"  and {len(group) - _MOST_LINES} more"] * (len(group) > _MOST_LINES)
        return "\n".join(map(printable, [*lines, "", *self.notes, f"Results: {self.result}"]))
