"""What running a marked trace yields: values, the ops that made them, and the events that were noted."""

from dataclasses import dataclass, field
from typing import Any

from msprobe_jax.marks import Note

Scope = tuple[str | int, ...]
"""The module calls around something, and the iterations of the loops around it."""


@dataclass(eq=False)
class Value:
    array: Any = None
    part_of: "tuple[Value, tuple[int, ...]] | None" = None
    """The value of which it is a copy, a cast, or a loop's slice, with the indices of that slice."""
    is_late: bool = False
    """Whether it comes from a backward pass."""
    is_literal: bool = False

    @property
    def origin(self) -> "tuple[Value, tuple[int, ...]]":
        return self.part_of or (self, ())


@dataclass(eq=False)
class TracedOp:
    name: str
    inputs: list[Value]
    outputs: list[Value]
    source: str
    scope: Scope
    primitives: dict[str, Any]


@dataclass(eq=False)
class Event:
    note: Note
    values: dict[str, dict[Any, Value]]
    """By section and key."""
    source: str = ""
    scope: Scope = ()
    inside: "list[TracedOp | Event]" = field(default_factory=list)
    gradients: dict[tuple[str, int], Value] = field(default_factory=dict)
    """Of a call's inputs and outputs, by section and place."""
    path: str = ""

    def section(self, name: str) -> list[Value]:
        return list(self.values.get(name, {}).values())


Item = TracedOp | Event


def events_in(items: list[Item], *kinds: str) -> list[Event]:
    return [item for item in items if isinstance(item, Event) and item.note.kind in kinds]


def all_items(items: list[Item]) -> list[Item]:
    """Each after those inside it."""
    return [inner for item in items for inner in (*all_items(getattr(item, "inside", [])), item)]
