"""Which golden weight belongs in which of the target's: by name where names work, else by order, class and shape."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

from msprobe_core.experiment.models import Weight

_STATISTICS = ("running_mean", "running_var")


@dataclass(frozen=True, eq=False)
class Slot:
    """A weight as the pairing sees it."""

    weight: Weight
    path: str
    """Of its module."""
    label: str
    """Its own name in PyTorch's words, such as `weight` for `gamma`."""
    kind: str
    """Its module's class, likewise."""
    shape: tuple[int, ...]
    is_float: bool
    turn: int | None
    """When its module runs, or else where it is defined; None if the model ran without it."""

    @property
    def name(self) -> str:
        return self.weight.name

    @property
    def tensor(self) -> Any:
        return self.weight.tensor

    @property
    def axes(self) -> tuple[int, ...]:
        return tuple(size for size in self.shape if size != 1)

    @property
    def form(self) -> Hashable:
        """Equal for weights that fit each other: the same but for axes of length 1, or a matrix and its transpose."""
        return self.is_float, tuple(sorted(self.axes)) if len(self.axes) == 2 else self.axes

    @property
    def is_required(self) -> bool:
        """Other buffers are counters, masks and tables, which a port may well compute instead."""
        return not self.weight.is_buffer or self.label in _STATISTICS


class WeightPairing:
    def __init__(self, ours: Sequence[Slot], theirs: Sequence[Slot], by_calls: bool) -> None:
        self.partner: dict[Slot, Slot] = {}
        self.named: set[Slot] = set()
        """Those of the target's that were paired by name."""
        self.problems: list[str] = []
        self._ours, self._theirs = ours, theirs
        self._pair_by_name()
        ours, theirs = self._free()
        # Without a run, the order of definitions is evidence only if both models define like weights in like order.
        self._has_order = by_calls or _outline(ours) == _outline(theirs)
        for key in (lambda slot: (slot.form, slot.label), lambda slot: (slot.form, slot.is_required)):
            for mine, yours in _grouped(*self._free(), key):
                self._pair_group(mine, yours)
        self._find_problems()

    def _pair_by_name(self) -> None:
        by_name = {(slot.path, slot.label): slot for slot in self._theirs}
        numbering = _numbering(self._ours), _numbering(self._theirs)
        for slot in self._ours:
            other = by_name.get((slot.path, slot.label))
            # Where one model has layers 0, 2 and 4 and the other 0, 1 and 2, the two called 2 are not partners.
            if other is None or any(numbering[0][stem] != numbering[1][stem] for stem, _ in _numbered(slot.path)):
                continue
            if other.form == slot.form:
                self.partner[slot] = other
                self.named.add(slot)

    def _free(self) -> tuple[list[Slot], list[Slot]]:
        taken = set(self.partner.values())
        return [slot for slot in self._ours if slot not in self.partner], [s for s in self._theirs if s not in taken]

    def _pair_group(self, mine: list[Slot], yours: list[Slot]) -> None:
        """Weights of one shape. They are told apart by whatever splits both sides alike, and then by order."""
        if len(mine) != len(yours):  # a tied weight may have two names in one model only
            mine, yours = _distinct(mine, self.partner), _distinct(yours, self.partner.values())
        if len(mine) != len(yours):
            return
        shared = {kind for kind, _ in _counts(mine, attrgetter("kind")) & _counts(yours, attrgetter("kind"))}
        keys = (
            lambda slot: slot.kind if slot.kind in shared else "",
            lambda slot: slot.path.rpartition(".")[2].strip("0123456789"),
            lambda slot: slot.turn is None,
        )
        for key in keys:
            if len(counts := _counts(mine, key)) > 1 and counts == _counts(yours, key):
                for group in _grouped(mine, yours, key):
                    self._pair_group(*group)
                return
        if len(mine) == 1 or (self._has_order and all(slot.turn is not None for slot in (*mine, *yours))):
            self.partner.update(zip(*(sorted(side, key=lambda slot: slot.turn or 0) for side in (mine, yours))))

    def _find_problems(self) -> None:
        ours, theirs = self._free()
        ours, theirs = _distinct(ours, self.partner), _distinct(theirs, self.partner.values())
        mentioned: set[Slot] = set()
        for slot in (slot for slot in ours if slot.is_required):
            rivals = [other for other in theirs if other.form == slot.form and other.is_required]
            rivals = [other for other in rivals if other.label == slot.label] or rivals
            namesake = next((other for other in theirs if (other.path, other.label) == (slot.path, slot.label)), None)
            if len(rivals) > 1:
                problem = (
                    f"could take {' or '.join(other.name for other in rivals[:3])}{' or more' * (len(rivals) > 3)}"
                )
            elif rivals:
                problem = f"is not the only one that could take {rivals[0].name}"
            elif namesake is not None:
                problem, rivals = f"does not fit the golden one, which is {list(namesake.shape)}", [namesake]
            else:
                problem = "has no partner"
            mentioned.update(rivals)
            self.problems.append(f"the target's {slot.name} {list(slot.shape)} {problem}")
        unused = (slot for slot in theirs if slot.is_required and slot not in mentioned)
        self.problems += [f"the golden {slot.name} {list(slot.shape)} has no partner" for slot in unused]


def _grouped(
    ours: list[Slot], theirs: list[Slot], key: Callable[[Slot], Hashable]
) -> list[tuple[list[Slot], list[Slot]]]:
    groups: dict[Hashable, tuple[list[Slot], list[Slot]]] = defaultdict(lambda: ([], []))
    for side, slots in enumerate((ours, theirs)):
        for slot in slots:
            groups[key(slot)][side].append(slot)
    return list(groups.values())


def _counts(slots: list[Slot], key: Callable[[Slot], Hashable]) -> set[tuple[Hashable, int]]:
    return set(Counter(map(key, slots)).items())


def _distinct(slots: list[Slot], paired: Iterable[Slot]) -> list[Slot]:
    """One name for each tensor that has no partner under any name."""
    taken = {id(slot.tensor) for slot in paired}
    first = {id(slot.tensor): slot for slot in reversed(slots)}
    return [slot for slot in slots if first[id(slot.tensor)] is slot and id(slot.tensor) not in taken]


def _outline(slots: list[Slot]) -> list[Hashable]:
    return [slot.form for slot in _distinct(slots, ()) if not slot.weight.is_buffer]


def _numbered(path: str) -> list[tuple[str, str]]:
    """For each number in a path, what comes before it and the number."""
    return [(path[: match.start()], match[0]) for match in re.finditer(r"\d+", path)]


def _numbering(slots: Sequence[Slot]) -> dict[str, set[str]]:
    numbers = defaultdict(set)
    for slot in slots:
        for stem, number in _numbered(slot.path):
            numbers[stem].add(number)
    return numbers
