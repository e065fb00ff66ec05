"""A pairing of weights, with the choices that it had to make."""

from collections.abc import Hashable, Iterable, Mapping
from typing import NamedTuple

from msprobe_core.experiment.weights.recipes import Recipe, plain_recipe
from msprobe_core.experiment.weights.slots import Slot
from msprobe_core.numerics.grouping import grouped

Decisions = Mapping[Hashable, int]
"""The option to take, by the key of a choice. Without an entry it is the first."""

EVERY_CLUSTER = "every cluster"


class PairingChoice(NamedTuple):
    """Something that only the values can show."""

    key: Hashable
    """Equal in all layers of a list, which decide together. So a layer that departs from the others stays wrong."""
    cluster: Hashable
    """The choices of one cluster show in the same values, and are tried together."""
    options: int
    named: int
    """How many of the first options agree with the names. All do, if the names say nothing."""
    slots: tuple[Slot, ...]


class Proposal:
    def __init__(self, ours: list[Slot], theirs: list[Slot], decisions: Decisions) -> None:
        self.recipes: dict[Slot, Recipe] = {}
        self.reasons: dict[Slot, str] = {}
        self.choices: list[PairingChoice] = []
        self.goldens = {slot.name: slot for slot in theirs}
        self._ours, self._theirs, self._decisions = ours, theirs, decisions
        self._modules = grouped([*ours, *theirs], lambda slot: (slot.side, slot.path))
        self._settled: set[Slot] = set()

    def choose(self, choice: PairingChoice) -> int:
        if choice.options == 1:
            return 0
        self.choices.append(choice)
        return self._decisions.get(choice.key, 0)

    def is_free(self, slot: Slot) -> bool:
        return slot not in self._settled

    def free(self) -> tuple[list[Slot], list[Slot]]:
        """The weights of each model that have no partner under any of their names."""
        return _untied(self._ours, self._settled), _untied(self._theirs, self._settled)

    def pair(self, slot: Slot, other: Slot, reason: str) -> None:
        self.add(slot, plain_recipe(slot, other), reason)

    def add(self, slot: Slot, recipe: Recipe, reason: str) -> None:
        self.recipes[slot], self.reasons[slot] = recipe, reason
        self._settled.update((slot, *(self.goldens[name] for name in recipe.golden)))

    def partners(self) -> dict[Slot, Slot]:
        """Those that are neither fused nor split."""
        whole = {slot: recipe for slot, recipe in self.recipes.items() if len(recipe.golden) == 1 and not recipe.split}
        return {slot: self.goldens[recipe.golden[0]] for slot, recipe in whole.items()}

    def module_of(self, slot: Slot) -> list[Slot]:
        return self._modules[slot.side, slot.path]

    def follow(self, slot: Slot, sources: list[Slot], recipe: Recipe, reason: str) -> None:
        """A layer's bias and buffers go where its weight goes."""
        if len(sources) > 1 or recipe.split:
            biases = [self._bias_of(source) for source in sources]
            bias, names = self._bias_of(slot), tuple(other.name for other in biases if other is not None)
            if bias is not None and self.is_free(bias) and len(names) == len(sources):
                self.add(bias, Recipe(names, recipe.split, recipe.part, recipe.groups, regroup=recipe.regroup), reason)
            return
        others = {(other.label, other.form): other for other in self.module_of(sources[0])}
        for mate in self.module_of(slot):
            other = others.get((mate.label, mate.form))
            follows = not mate.is_required or (mate.has_usual_label and slot.label == sources[0].label == "weight")
            if follows and other is not None and self.is_free(mate) and self.is_free(other):
                self.pair(mate, other, reason)

    def _bias_of(self, matrix: Slot) -> Slot | None:
        mates = [mate for mate in self.module_of(matrix) if mate.is_required and len(mate.shape) == 1]
        mates = [mate for mate in mates if mate.shape[0] in matrix.shape]
        return mates[0] if len(mates) == 1 else None


def distinct(slots: Iterable[Slot]) -> list[Slot]:
    """The first name of each tensor."""
    return [names[0] for names in grouped(slots, lambda slot: id(slot.tensor)).values()]


def _untied(slots: list[Slot], settled: set[Slot]) -> list[Slot]:
    taken = {id(slot.tensor) for slot in slots if slot in settled}
    return [slot for slot in slots if id(slot.tensor) not in taken]
