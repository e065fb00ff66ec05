"""Read the user's mapping, and write a pairing as one."""

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from msprobe_core.errors import MsprobeError, did_you_mean
from msprobe_core.experiment.weights.recipes import Recipe, plain_recipe
from msprobe_core.experiment.weights.slots import Slot
from msprobe_core.io.documents import read_document
from msprobe_core.io.settings import parse_settings
from msprobe_core.numerics.dtypes import Array
from msprobe_core.ops.paths import INDEX

Source = str | list[str] | Mapping[str, Any] | Callable[[Mapping[str, Array]], Any] | None
WeightMapping = Mapping[str, Source] | str | os.PathLike[str]
"""The mapping itself, or the path of a file that holds it."""


class Mapped:
    """What a mapping settles."""

    def __init__(
        self, mapping: WeightMapping, ours: list[Slot], theirs: list[Slot], arrays: Mapping[str, Array]
    ) -> None:
        self.values: dict[Slot, Array] = {}
        self.recipes: dict[Slot, Recipe] = {}
        """That of a function has only the names that it read."""
        self.functions: dict[Slot, Callable[[Mapping[str, Array]], Any]] = {}
        self.left_out: list[str] = []
        self._goldens, self._arrays = {slot.name: slot for slot in theirs}, arrays
        targets = {slot.name: slot for slot in ours}
        for name, (source, stars) in _expanded(entries_of(mapping), targets, self._goldens).items():
            if source is None:
                self.left_out.append(name)
            else:
                self._add(targets[name], source, stars)
        used = {name for recipe in self.recipes.values() for name in recipe.golden}
        self.ours = _without(ours, {slot.name for slot in self.recipes}.union(self.left_out))
        self.theirs = _without(theirs, used.union(self.left_out))
        """The weights of each model that are still to be paired."""

    def _add(self, slot: Slot, source: Source, stars: tuple[str, ...]) -> None:
        if callable(source):
            arrays = _ArraysOfLayer(self._arrays, stars)
            values = np.asarray(source(arrays))
            recipe = Recipe(tuple(dict.fromkeys(arrays.read)))
            self.functions[slot] = lambda golden: source(_ArraysOfLayer(golden, stars))
        else:
            recipe = self._recipe(slot, source, stars)
            try:
                values = recipe.values(self._arrays)
            except MsprobeError:
                raise
            except ValueError as error:
                raise MsprobeError(f"The mapping's entry for {slot.name} does not fit: {error}.") from None
            if values.squeeze().shape == slot.axes:
                values = values.reshape(slot.shape)
        if values.shape != slot.shape:
            raise MsprobeError(
                f"The mapping gives {slot.name} values of shape {list(values.shape)}, and it has {list(slot.shape)}."
                " Map it to a function that returns that shape."
            )
        self.values[slot], self.recipes[slot] = values, recipe

    def _recipe(self, slot: Slot, source: Source, stars: tuple[str, ...]) -> Recipe:
        recipe = parse_recipe(slot.name, source, stars)
        other = self._goldens.get(recipe.golden[0])
        if isinstance(source, str) and other is not None and other.form == slot.form:
            return plain_recipe(slot, other)
        return recipe


def parse_recipe(name: str, source: Source, stars: tuple[str, ...]) -> Recipe:
    """The entry for the weight of this name, with `stars` in the place of its `*`."""
    written: dict[str, Any] = dict(source) if isinstance(source, Mapping) else {"golden": source}
    if isinstance(written.get("golden"), str):
        written["golden"] = [written["golden"]]
    recipe = parse_settings(written, Recipe, f"The mapping's entry for {name}")
    if not recipe.golden:
        raise MsprobeError(f"The mapping gives {name} no golden name. Write None to leave it out.")
    return msgspec.structs.replace(recipe, golden=tuple(filled(golden, stars) for golden in recipe.golden))


def as_mapping(
    recipes: Mapping[Slot, Recipe], left_out: list[str], ours: list[Slot], theirs: list[Slot]
) -> dict[str, Any]:
    """Plain data that `Mapped` reads. It also converts a checkpoint, where no model tells a shape or a class."""
    goldens = {slot.name: slot for slot in theirs}
    first_names = {id(slot.tensor): slot.name for slot in reversed(theirs)}  # which a checkpoint keeps of tied weights
    entries: dict[str, dict[str, Any] | None] = {}
    for slot in filter(recipes.__contains__, ours):
        names = tuple(first_names[id(goldens[name].tensor)] for name in recipes[slot].golden)
        entries[slot.name] = _entry(slot, msgspec.structs.replace(recipes[slot], golden=names), goldens)
    used = {id(goldens[name].tensor) for recipe in recipes.values() for name in recipe.golden}
    spare = [slot.name for slot in theirs if not slot.is_required and id(slot.tensor) not in used]
    entries |= dict.fromkeys(name for name in (*left_out, *spare) if name not in entries)
    return _with_patterns(entries, [slot.name for slot in ours], list(goldens))


def _entry(slot: Slot, recipe: Recipe, goldens: Mapping[str, Slot]) -> dict[str, Any]:
    empty = {name: np.empty(goldens[name].shape, np.dtype([])) for name in recipe.golden}  # which take no memory
    if recipe.values(empty).shape != slot.shape:
        recipe = msgspec.structs.replace(recipe, shape=slot.shape)
    fields: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(recipe))
    is_single = len(fields) == 1 and len(recipe.golden) == 1
    if is_single and plain_recipe(slot, goldens[recipe.golden[0]]).transpose:
        fields["transpose"] = False
    return fields


def _with_patterns(entries: Mapping[str, Any], targets: list[str], goldens: list[str]) -> dict[str, Any]:
    """Layers that are all filled alike share one entry. `*` stands for as many of a name's first numbers as it can."""
    mapping: dict[str, Any] = {}
    shared: set[str] = set()
    for name in (name for name in entries if name not in shared):
        key, entry, known = name, _spelt(entries[name], []), targets if entries[name] else [*targets, *goldens]
        for count in range(len(INDEX.findall(name)), 0, -1):
            pattern = INDEX.sub("*", name, count=count)
            matches = list(filter(None, map(matcher(pattern).fullmatch, known)))
            alike = [_spelt(entries[match[0]], match.groups()) for match in matches if match[0] in entries]
            if len(alike) == len(matches) > 1 and all(own == alike[0] for own in alike):
                key, entry = pattern, alike[0]
                shared.update(match[0] for match in matches)
                break
        mapping[key] = entry
    return mapping


def _spelt(fields: dict[str, Any] | None, indices: Sequence[str]) -> Any:
    """An entry in its shortest form, with `*` in the golden names for the `indices` that they repeat."""
    if fields is None:
        return None
    names = [_starred(name, indices) for name in fields["golden"]]
    golden = names if len(names) > 1 else names[0]
    return golden if len(fields) == 1 else fields | {"golden": golden}


def _starred(name: str, indices: Sequence[str]) -> str:
    for index in indices:
        done, star, rest = name.rpartition("*")
        match = INDEX.search(rest)
        if match is None or match[0] != index:
            break
        name = done + star + INDEX.sub("*", rest, count=1)
    return name


def entries_of(mapping: WeightMapping) -> Mapping[str, Source]:
    entries = read_document(Path(mapping)) if isinstance(mapping, str | os.PathLike) else mapping
    if not isinstance(entries, Mapping):
        raise MsprobeError(f"A mapping holds `target's name: golden name` for each weight, not {entries!r:.80}.")
    return entries


def _expanded(
    entries: Mapping[str, Source], targets: Mapping[str, Slot], goldens: Mapping[str, Slot]
) -> dict[str, tuple[Source, tuple[str, ...]]]:
    """By name: the source, and what each `*` stands for. Of two entries, the one with fewer `*` decides."""
    found: dict[str, tuple[Source, tuple[str, ...]]] = {}
    for key, source in sorted(entries.items(), key=lambda entry: -str(entry[0]).count("*")):
        names = [*targets, *goldens] if source is None else targets
        matches = list(filter(None, map(matcher(str(key)).fullmatch, names)))
        if not matches:
            hint = did_you_mean(str(key), targets) or " Its keys are the names of the target's weights."
            raise MsprobeError(f"The mapping names {key!r}, which is no weight of the target.{hint}")
        found.update((match[0], (source, match.groups())) for match in matches)
    return found


def matcher(pattern: str) -> re.Pattern[str]:
    return re.compile("([^.]*)".join(map(re.escape, pattern.split("*"))))


def filled(name: str, stars: tuple[str, ...]) -> str:
    for star in stars:
        name = name.replace("*", star, 1)
    return name


def _without(slots: list[Slot], names: set[str]) -> list[Slot]:
    """A tied weight goes under all its names."""
    tensors = {id(slot.tensor) for slot in slots if slot.name in names}
    return [slot for slot in slots if id(slot.tensor) not in tensors]


class _ArraysOfLayer(Mapping[str, Array]):
    """What a function of the mapping is given: `*` in a name stands for what it matched in the entry's key."""

    def __init__(self, arrays: Mapping[str, Array], stars: tuple[str, ...]) -> None:
        self._arrays, self._stars = arrays, stars
        self.read: list[str] = []

    def __getitem__(self, name: str) -> Array:
        name = filled(name, self._stars)
        values = self._arrays[name]
        self.read.append(name)
        return values

    def __contains__(self, name: object) -> bool:
        return filled(str(name), self._stars) in self._arrays

    def __iter__(self) -> Iterator[str]:
        return iter(self._arrays)

    def __len__(self) -> int:
        return len(self._arrays)
