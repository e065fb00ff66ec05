"""Apply a mapping to a checkpoint. Everything is checked from the shapes before the first byte is written."""

import math
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from msprobe_core.checkpoint.contents import Checkpoint
from msprobe_core.checkpoint.formats import open_checkpoint
from msprobe_core.checkpoint.weights import StoredWeight, concatenate, paired_blocks
from msprobe_core.checkpoint.writing import WRITERS
from msprobe_core.errors import MsprobeError, did_you_mean
from msprobe_core.experiment.weights.mapping import Source, entries_of, filled, matcher, parse_recipe
from msprobe_core.experiment.weights.recipes import Recipe
from msprobe_core.io.atomic import replacing
from msprobe_core.ops.paths import INDEX
from msprobe_core.report.progress import progress_bar

_MOST_NAMED = 10


def convert(mapping: Path, source: Path, destination: Path) -> tuple[int, dict[str, str]]:
    """Returns the number of weights written, and the reason for each entry of the source that was left out."""
    writer = WRITERS.get(destination.suffix.lower())
    if writer is None:
        raise MsprobeError(f"The destination must be a file that ends in {' or '.join(WRITERS)}, not {destination}.")
    _check_absent(destination)
    entries, checkpoint = entries_of(mapping), open_checkpoint(source)
    unwanted = [matcher(str(key)) for key, entry in entries.items() if entry is None]
    recipes = _recipes(entries, checkpoint.weights)
    weights = {name: _made(name, recipe, checkpoint.weights) for name, recipe in recipes.items() if recipe}
    used = {name: checkpoint.weights[name] for recipe in recipes.values() if recipe for name in recipe.golden}
    for name in {*checkpoint.names(), *checkpoint.opaque_files} - used.keys():
        if any(pattern.fullmatch(name) for pattern in unwanted):
            checkpoint.leave_out(name, "the mapping leaves it out")
    _check_whole(checkpoint, used)
    if not weights:
        raise MsprobeError(f"{mapping} leaves every weight out, so there is nothing to write.")
    destination.parent.mkdir(parents=True, exist_ok=True)
    with replacing(destination) as partial, progress_bar("Converting", len(weights)) as advance:
        with partial.open("wb") as file:
            writer(file, weights, advance)
        _check_absent(destination)
    return len(weights), checkpoint.left_out | dict.fromkeys(checkpoint.values, "it is no tensor")


def _check_absent(destination: Path) -> None:
    if destination.exists() or destination.is_symlink():
        raise MsprobeError(f"{destination} exists, and is never overwritten. Give another name, or remove it.")


def _recipes(entries: Mapping[str, Source], weights: Mapping[str, StoredWeight]) -> dict[str, Recipe | None]:
    """By the new name. The source's names say what `*` stands for, and the entry with fewer `*` decides."""
    found: dict[str, Recipe | None] = {}
    by_stars = sorted(((str(key), entry) for key, entry in entries.items()), key=lambda item: -item[0].count("*"))
    for key, entry in by_stars:
        if entry is None:
            found |= dict.fromkeys(filter(matcher(key).fullmatch, found))
            continue
        patterns = parse_recipe(key, entry, ()).golden
        if any(pattern.count("*") != key.count("*") for pattern in patterns):
            raise MsprobeError(f"In the mapping's entry for {key}, each name must have as many `*` as the key.")
        matches = (match for pattern in patterns for match in map(matcher(pattern).fullmatch, weights) if match)
        for stars in dict.fromkeys(match.groups() for match in matches) or [()]:
            found[filled(key, stars)] = parse_recipe(key, entry, stars)
    return found


def _made(name: str, recipe: Recipe, weights: Mapping[str, StoredWeight]) -> StoredWeight:
    for golden in recipe.golden:
        if golden not in weights:
            hint = did_you_mean(golden, weights) or f" Its names are such as {next(iter(weights))!r}."
            raise MsprobeError(f"The mapping makes {name} from {golden!r}, which the source lacks.{hint}")
    try:
        weight = weights[recipe.golden[0]]
        if len(recipe.golden) > 1 or recipe.split or recipe.regroup:
            weight = _rearranged(recipe, [weights[golden] for golden in recipe.golden])
        if recipe.transpose:
            weight = weight.squeezed()
            weight = weight.with_axes(range(len(weight.shape))[::-1])
        if recipe.shape is not None:
            if math.prod(recipe.shape) != weight.size:
                raise ValueError(f"`shape` must have {weight.size} elements")
            weight = weight.reshaped(recipe.shape or (1,)) or StoredWeight.of(weight.array().reshape(recipe.shape))
    except (ValueError, IndexError) as error:
        shapes = ", ".join(f"{weights[golden].dtype}{list(weights[golden].shape)}" for golden in recipe.golden)
        raise MsprobeError(f"The mapping's entry for {name} does not fit {shapes}: {error}.") from None
    return weight


def _rearranged(recipe: Recipe, parts: list[StoredWeight]) -> StoredWeight:
    """The recipe is applied to the numbers of the rows, so that nothing is read yet."""
    axis = range(len(parts[0].shape))[recipe.axis]
    whole, ends = concatenate(parts, axis), np.cumsum([part.shape[axis] for part in parts])
    numbers = dict(zip(map(str, range(len(parts))), np.split(np.arange(ends[-1]), ends[:-1])))
    rows = replace(recipe, golden=tuple(numbers), axis=0, transpose=False, shape=None).values(numbers)
    runs = np.split(rows, np.flatnonzero(np.diff(rows) != 1) + 1)
    return concatenate([whole.narrow(axis, int(run[0]), len(run)) for run in runs], axis)


def _check_whole(checkpoint: Checkpoint, used: Mapping[str, StoredWeight]) -> None:
    problems = dict.fromkeys(checkpoint.opaque_files, "its format is not known") | checkpoint.unread
    for name, weight in used.items():
        if not all(_are_equal(weight, replica) for replica in weight.replicas):
            problems[name] = "its shards hold different copies"
    for name, cause in problems.items():
        raise MsprobeError(f"{name} of the source cannot be converted: {cause}. `{name}: null` would leave it out.")
    for name, weight in list(checkpoint.weights.items()):
        twins = (other for other, kept in used.items() if _are_equal(weight, kept))
        if name not in used and len(weight.shape) > 1 and (twin := next(twins, None)):
            checkpoint.leave_out(name, f"it is tied to {twin}")
    if left := [name for name in checkpoint.weights if name not in used]:
        patterns = list(dict.fromkeys(INDEX.sub("*", name) for name in left)) if len(left) > _MOST_NAMED else left
        raise MsprobeError(
            f"Nothing was written: {len(left)} of the source's weights would be left over. Map each, or leave it out"
            " with `NAME: null`:\n  " + "\n  ".join(patterns[:_MOST_NAMED])
        )


def _are_equal(first: StoredWeight, second: StoredWeight) -> bool:
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        return False
    return all(ours.array().tobytes() == theirs.array().tobytes() for ours, theirs in paired_blocks(first, second))
