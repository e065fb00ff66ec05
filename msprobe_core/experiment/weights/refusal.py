"""Say why weights cannot be copied, and offer the mapping to write."""

from collections.abc import Mapping

import numpy as np

from msprobe_core.errors import MsprobeError
from msprobe_core.experiment.weights.by_names import fits
from msprobe_core.experiment.weights.fusion import guess_by_roles
from msprobe_core.experiment.weights.mapping import as_mapping
from msprobe_core.experiment.weights.proposal import Proposal, distinct
from msprobe_core.experiment.weights.recipes import Recipe, plain_recipe
from msprobe_core.experiment.weights.slots import Slot
from msprobe_core.numerics.dtypes import Array

_MOST_PROBLEMS = 8
_MOST_RIVALS = 3


class Refusal:
    """Collects the problems, each with the likeliest entry of a mapping that settles it."""

    def __init__(self) -> None:
        self._problems: dict[Slot, str] = {}
        self._recipes: dict[Slot, Recipe] = {}
        self._left_out: list[str] = []

    def add(self, slot: Slot, problem: str, recipe: Recipe | None) -> None:
        self._problems.setdefault(slot, f"the target's {slot.name} {list(slot.shape)} {problem}")
        if recipe is None:
            self._left_out.append(slot.name)
        else:
            self._recipes.setdefault(slot, recipe)

    def add_unpaired(self, proposal: Proposal) -> None:
        ours, theirs = ([slot for slot in distinct(side) if slot.is_required] for side in proposal.free())
        guesses = guess_by_roles(ours, theirs)
        for slot, recipe in guesses.items():
            self.add(slot, f"may be {describe(recipe)}, in blocks or by head", recipe)
        guessed = {name for recipe in guesses.values() for name in recipe.golden}
        ours, theirs = [slot for slot in ours if slot not in guesses], [s for s in theirs if s.name not in guessed]
        unused, mentioned = list(theirs), set[Slot]()
        modules = {slot.path: other.path for slot, other in proposal.partners().items()}
        for slot in ours:
            rivals = [other for other in theirs if fits(slot, other)]
            rivals = [other for other in rivals if other.label == slot.label] or rivals
            namesake = next((other for other in theirs if (other.path, other.label) == (slot.path, slot.label)), None)
            free = [other for other in rivals if other in unused]
            free = [other for other in free if other.path == modules.get(slot.path)] or free
            guess = min(free, key=lambda other: other.roles != slot.roles, default=None)
            if guess is not None:
                modules[slot.path] = guess.path
            if len(rivals) > 1:
                problem = f"could take {' or '.join(other.name for other in rivals[:_MOST_RIVALS])}"
                problem += " or more" if len(rivals) > _MOST_RIVALS else ""
            elif rivals:
                problem = f"is not the only one that could take {rivals[0].name}"
            elif namesake is not None:
                problem, rivals = f"does not fit the golden one, which is {list(namesake.shape)}", [namesake]
            else:
                problem = "has no partner"
            mentioned.update(rivals)
            self.add(slot, problem, None if guess is None else plain_recipe(slot, guess))
            unused = [other for other in unused if other is not guess]
        for other in unused:
            self._left_out.append(other.name)
            if other not in mentioned:
                self._problems[other] = f"the golden {other.name} {list(other.shape)} has no partner"

    def add_conflicts(self, values: Mapping[Slot, Array], recipes: Mapping[Slot, Recipe]) -> None:
        first: dict[int, Slot] = {}
        for slot in values:
            twin = first.setdefault(id(slot.tensor), slot)
            if twin is not slot and not np.array_equal(values[twin], values[slot]):
                names = " and ".join(describe(recipes[name]) for name in (slot, twin))
                self._problems[slot] = f"the target's {slot.name} is tied to {twin.name}, but {names} differ"
                self._recipes |= dict.fromkeys((twin, slot), recipes[twin])
                self._left_out += [name for name in recipes[slot].golden if name != slot.name]

    def raise_if_any(self, proposal: Proposal, ours: list[Slot], theirs: list[Slot], has_run: bool) -> None:
        if not self._problems:
            return
        lines = list(self._problems.values())
        if len(lines) > _MOST_PROBLEMS:
            lines[_MOST_PROBLEMS:] = [f"and {len(lines) - _MOST_PROBLEMS} more"]
        # A golden weight that a mapping names is used up, so all its parts must be named.
        split = {recipe.golden for recipe in self._recipes.values() if recipe.split}
        parts = {slot: recipe for slot, recipe in proposal.recipes.items() if recipe.golden in split}
        mapping = as_mapping(parts | self._recipes, self._left_out, ours, theirs)
        advice = "If a layer lacks a weight, such as a bias, fix the layer. "
        if not has_run:
            advice += "If you give `inputs`, the values can decide. "
        raise MsprobeError(
            "No weight was copied:\n"
            + "".join(f"  {line}\n" for line in lines)
            + f"{advice}Or check each line of this guess, and give it as `mapping=`, or to `compare_models` as"
            + " `copy_weights=`. None leaves a weight out.\nmapping = {\n"
            + "".join(f"    {name!r}: {source!r},\n" for name, source in mapping.items())
            + "}"
        )


def describe(recipe: Recipe) -> str:
    text = " + ".join(recipe.golden)
    if recipe.split:
        text = f"part {recipe.part} of {text}"
    if recipe.groups > 1:
        text += f" in {recipe.groups} groups"
    return f"{text} transposed" if recipe.transpose else text
