"""The account of a configuration check, and the few lines that it prints."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from msprobe_core.account import Doubt, Outcome, is_clear, outcome_of
from msprobe_core.io.cells import printable
from msprobe_core.io.phrases import first_of

_MOST_LINES = 25
_MOST_NAMES = 5
_WIDEST = 200


class ConfigDifference(NamedTuple):
    """One line of a verdict."""

    text: str
    matters: bool = True
    """False if it cannot change the numbers."""


class SheetRow(NamedTuple):
    cells: list[Any]
    level: str
    """`pass`, `warning` or `error`."""
    line: str = ""
    """What the verdict says of it, if anything."""
    matters: bool = True


@dataclass
class SettingsVerdict:
    result: Path
    differences: list[ConfigDifference] = field(default_factory=list)
    doubts: list[Doubt] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """What is excused from the comparison, and why."""

    @property
    def outcome(self) -> Outcome:
        causes = [difference for difference in self.differences if difference.matters]
        return outcome_of(causes, self.doubts, bool(self.differences))

    @property
    def is_clear(self) -> bool:
        return is_clear(self.outcome)

    def __str__(self) -> str:
        blocks = [["Nothing that was compared differs in a way that can change the numbers."]] if self.is_clear else []
        groups = {
            "Differences that can change the numbers": [text for text, matters in self.differences if matters],
            "Not compared, so the check cannot pass": [str(doubt) for doubt in self.doubts],
            "Other differences": [text for text, matters in self.differences if not matters],
        }
        for title, group in groups.items():
            if group:
                blocks.append([f"{title}: {len(group)}", *(f"  {text[:_WIDEST]}" for text in group[:_MOST_LINES])])
            if len(group) > _MOST_LINES:
                blocks[-1].append(f"  and {len(group) - _MOST_LINES} more")
        legend = []
        if any("<text:" in difference.text for difference in self.differences):
            legend.append("<text:...> is the digest of free text, such as a path: look the setting up in your files.")
        blocks.append([*self.notes, *legend, f"Results: {self.result}"])
        return "\n\n".join("\n".join(map(printable, block)) for block in blocks)


def against(name: str, other: str, ours: Any, theirs: Any) -> str:
    """A name is empty where its side lacks the setting."""
    shown = [spelt(value) if key else "not set" for key, value in ((name, ours), (other, theirs))]
    second = f"{other} is " if name and other and name != other else ""
    return f"{name or other} is {shown[0]} in bench and {second}{shown[1]} in cmp"


def spelt(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(spelt, value))}]"
    text = str(value)
    return text if text and text == text.strip() else repr(text)


def some_of(names: list[str]) -> str:
    return first_of(names, _MOST_NAMES)
