"""All that a checkpoint holds, sorted by what can be done with it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from msprobe_core.checkpoint.weights import StoredWeight

Item = TypeVar("Item")


@dataclass
class Checkpoint:
    """Each entry and each file that was not opened is in one of the dicts, by name."""

    weights: dict[str, StoredWeight] = field(default_factory=dict)
    values: dict[str, Any] = field(default_factory=dict)
    """Numbers, text and lists of them."""
    opaque_files: dict[str, Path] = field(default_factory=dict)
    """Files that may hold weights, in a format that cannot be read."""
    plain_files: dict[str, Path] = field(default_factory=dict)
    """Text, tokenizers and pictures."""
    unread: dict[str, str] = field(default_factory=dict)
    """Entries that should be compared and cannot be, each with the cause."""
    left_out: dict[str, str] = field(default_factory=dict)
    """What needs no comparing, each with the reason."""
    parts: list[list[str]] = field(default_factory=list)
    """The names of the weights of each file or set of shards."""
    is_from_training: bool = False
    """Whether it has optimizer state, or its model under a key such as `state_dict`."""

    def names(self) -> list[str]:
        """Of the entries that are not left out."""
        return [*self.weights, *self.values, *self.unread]

    def leave_out(self, name: str, reason: str) -> None:
        for entries in (self.weights, self.values, self.opaque_files, self.plain_files, self.unread):
            entries.pop(name, None)
        self.left_out[name] = reason

    def add(self, other: Checkpoint, rename: Callable[[str], str] = str) -> None:
        """Take in all of `other`. Nothing is replaced: a name that is taken gets a number."""
        new_names = {name: put(self.weights, rename(name), weight) for name, weight in other.weights.items()}
        self.parts += [[new_names[name] for name in part if name in new_names] for part in other.parts]
        for name, value in other.values.items():
            put(self.values, rename(name), value)
        self.opaque_files |= {rename(name): path for name, path in other.opaque_files.items()}
        self.plain_files |= {rename(name): path for name, path in other.plain_files.items()}
        self.unread |= {rename(name): cause for name, cause in other.unread.items()}
        self.left_out |= {rename(name): reason for name, reason in other.left_out.items()}
        self.is_from_training |= other.is_from_training

    def add_under(self, prefix: str, other: Checkpoint) -> None:
        self.add(other, lambda name: prefix + name)


def put(entries: dict[str, Item], name: str, item: Item) -> str:
    """Returns the name that it got. `{"a.b": x, "a": {"b": y}}` has two entries that are both named `a.b`."""
    free, number = name, 1
    while free in entries:
        number += 1
        free = f"{name} ({number})"
    entries[free] = item
    return free
