"""A module call of the isolated run."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from msprobe_core.record.calls.module_tree import ModulePath


@dataclass(eq=False)
class IsolatedCall:
    name: str
    """That of its forward record."""
    place: ModulePath
    parent: IsolatedCall | None
    parameters: dict[str, Any]
    weights: dict[str, int] = field(default_factory=dict)
    """The size of the parameters of each module that has run within it, by path."""
    takes_floats: bool = True
    output_size: int = 0
    is_paired: bool = False
    """Whether its outputs have golden partners. The code of a call without them counts as its parent's."""
    is_isolated: bool = True

    @property
    def kind(self) -> str:
        return self.place.label.rpartition(".")[2]

    def owner(self) -> IsolatedCall:
        """The innermost paired call around it, or itself; else the outermost one."""
        return self if self.is_paired or self.parent is None else self.parent.owner()
