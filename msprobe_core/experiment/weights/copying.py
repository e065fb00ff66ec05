"""`copy_weights`: pair the weights, refuse what is not shown, and write the rest."""

import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import yaml

from msprobe_core.errors import MsprobeError
from msprobe_core.experiment.inputs import Inputs
from msprobe_core.experiment.models import Frameworks, LiveModel, cast
from msprobe_core.experiment.programs import PerModel, Program, per_model
from msprobe_core.experiment.runner import Runner
from msprobe_core.experiment.weights.by_names import crossed_names
from msprobe_core.experiment.weights.dataflow import Dataflow, Run, trace
from msprobe_core.experiment.weights.mapping import Mapped, WeightMapping, as_mapping
from msprobe_core.experiment.weights.pairing import WeightPairing
from msprobe_core.experiment.weights.probe import Probe
from msprobe_core.experiment.weights.proposal import Proposal
from msprobe_core.experiment.weights.recipes import GoldenArrays, Recipe, plain_recipe
from msprobe_core.experiment.weights.refusal import Refusal, describe
from msprobe_core.experiment.weights.replay import replayed
from msprobe_core.experiment.weights.search import Changes, ChoiceSearch, Rivals
from msprobe_core.experiment.weights.slots import Slot, slots_of
from msprobe_core.io.atomic import write_file
from msprobe_core.numerics.dtypes import Array
from msprobe_core.numerics.grouping import grouped
from msprobe_core.plugins import Plugins

log = logging.getLogger("msprobe")
_ROLES = ("target", "golden")


class Transfer(NamedTuple):
    """Where one of the target's weights came from."""

    golden: str
    """The golden weight's name; several, if it was made from several."""
    paired_by: str
    """`name`, `values`, `order of calls`, `order of definitions` or `mapping`."""
    transposed: bool = False


class CopiedWeights(dict[str, Transfer]):
    """The sources of the target's weights, by its names."""

    def __init__(self, sources: Mapping[str, Transfer], mapping: dict[str, Any], modules: dict[str, set[str]]) -> None:
        super().__init__(sources)
        self.mapping = mapping
        """The whole pairing, as `copy_weights` takes it."""
        self.modules = modules
        """By the path of a module of the target: the golden modules that its own weights came from."""

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the mapping as YAML."""
        if Path(path).suffix.lower() not in (".yaml", ".yml"):
            raise MsprobeError(f"A mapping is saved as YAML, so give a name that ends in .yaml, not {path}.")
        for name, source in self.mapping.items():
            if callable(source):
                raise MsprobeError(f"{name} is mapped by a function, which cannot be saved. Write it as plain data.")
        text = yaml.safe_dump(self.mapping, sort_keys=False, allow_unicode=True, width=120)
        try:
            write_file(Path(path), text)
        except OSError as error:
            raise MsprobeError(f"Cannot write {path}: {error.strerror}. Give another path.") from None


def copy_weights(
    target: Any, golden: Any, inputs: Any = None, *, mapping: WeightMapping | None = None, call: PerModel = None
) -> CopiedWeights:
    """Give the target the golden model's parameters and buffers. Returns their sources, by the target's names.

    Weights whose names differ are paired by running both models on `inputs`, also where one model fuses projections.
    If a pairing is not shown, `MsprobeError` prints the mapping to write, and nothing is copied.

    `mapping`, or the YAML file that it names, decides by the target's name: a golden name, a list of them to join, or
    a function that takes all golden arrays by name. `*` stands for a layer's number, and None leaves a weight out.
    `call` is as for `compare_models`.
    """
    frameworks = Frameworks()
    given = None if inputs is None else frameworks.inputs(inputs)
    sides: list[Program | Runner | LiveModel] = []
    for model, role, own_call in zip((target, golden), _ROLES, per_model(call, "call")):
        if (runner := frameworks.runner(model)) is not None:
            if own_call is not None:
                runner.use_call(own_call)
            sides.append(runner)
        else:
            live = frameworks.model(model, role)
            sides.append(live if given is None else Program(live, given, own_call, None))
    return transfer(sides, given, frameworks.plugins, mapping or {})


def transfer(
    sides: Sequence[Program | Runner | LiveModel], inputs: Inputs | None, plugins: Plugins, mapping: WeightMapping
) -> CopiedWeights:
    """`sides` are the target and the golden model. Without inputs they are plain `LiveModel`s."""
    models, runs = list[LiveModel](), list[Run]()
    with ExitStack() as replays:
        for side, role in zip(sides, _ROLES):
            if isinstance(side, LiveModel):
                models.append(side)
                continue
            model, run = (
                (side.model, side.run)
                if isinstance(side, Program)
                else replays.enter_context(replayed(side, role, inputs))
            )
            models.append(model)
            runs.append(run)
        return _transfer(models[0], models[1], plugins, tuple(runs) or None, mapping)


def _transfer(
    target: LiveModel, golden: LiveModel, plugins: Plugins, runs: tuple[Run, ...] | None, mapping: WeightMapping
) -> CopiedWeights:
    """`runs` call the two models. They are used only if names do not pair all weights."""
    ours, theirs = slots_of(target, plugins), slots_of(golden, plugins)
    arrays = GoldenArrays(golden, theirs)
    mapped = Mapped(mapping, ours, theirs, arrays)
    proposal, refusal = WeightPairing(mapped, theirs, None).propose({}), Refusal()
    rivals = Rivals([], [], [])
    if runs is None:
        for slot in (slot for choice in proposal.choices for slot in choice.slots):
            refusal.add(slot, "is square, and may be stored transposed", proposal.recipes[slot])
    elif not _is_settled(proposal):
        traced = trace(target, ours, runs[0]), trace(golden, theirs, runs[1])
        flow = Dataflow(traced[0].uses | traced[1].uses, traced[0].sizes | traced[1].sizes)
        pairing = WeightPairing(mapped, theirs, flow)
        proposal = pairing.propose({})
        if proposal.choices:
            probe = Probe((target, golden), runs, flow, mapped, theirs, arrays)
            proposal, rivals = ChoiceSearch(pairing.propose, probe.measure).run()
    recipes = proposal.recipes | mapped.recipes
    values = {slot: recipe.values(arrays).reshape(slot.shape) for slot, recipe in proposal.recipes.items()}
    values |= mapped.values
    values = {slot: values[slot] for slot in ours if slot in values}
    refusal.add_unpaired(proposal)
    _add_doubts(refusal, proposal, rivals, target, arrays)
    refusal.add_conflicts(values, recipes)
    refusal.raise_if_any(proposal, ours, theirs, runs is not None)
    _write(target, values)
    _warn(proposal, rivals)
    reasons = proposal.reasons | dict.fromkeys(mapped.recipes, "mapping")
    sources = {s.name: Transfer(", ".join(recipes[s].golden), reasons[s], recipes[s].transpose) for s in values}
    plain = {slot: recipe for slot, recipe in recipes.items() if slot not in mapped.functions}
    functions = {slot.name: function for slot, function in mapped.functions.items()}
    whole = as_mapping(plain, mapped.left_out, ours, theirs) | functions
    return CopiedWeights(sources, whole, _source_modules(recipes, ours, theirs))


def _source_modules(recipes: Mapping[Slot, Recipe], ours: list[Slot], theirs: list[Slot]) -> dict[str, set[str]]:
    """A tied weight belongs to several modules, and so tells nothing of one."""
    tensors = grouped([*ours, *theirs], lambda slot: (slot.side, id(slot.tensor))).values()
    untied = {names[0] for names in tensors if len(names) == 1}
    paths = {slot.name: slot.path for slot in theirs if slot in untied}
    modules: dict[str, set[str]] = {}
    for slot, recipe in recipes.items():
        if slot in untied:
            modules.setdefault(slot.path, set()).update(paths[name] for name in recipe.golden if name in paths)
    return modules


def _is_settled(proposal: Proposal) -> bool:
    is_whole = not any(slot.is_required for side in proposal.free() for slot in side)
    return is_whole and not proposal.choices and set(proposal.reasons.values()) <= {"name", "mapping"}


def _add_doubts(
    refusal: Refusal, proposal: Proposal, rivals: Rivals, target: LiveModel, arrays: Mapping[str, Array]
) -> None:
    own = proposal.recipes
    for slot, other in crossed_names(proposal).items():
        problem = f"is named like {other.name}, but is used like {describe(own[slot])}"
        refusal.add(slot, f"{problem}: the mapping below keeps that mistake in sight", plain_recipe(slot, other))
    # Only whole weights count: a fresh fused matrix equals its parts in a row if both models come from one seed.
    whole = proposal.partners()
    for changes in rivals.beaten:
        if all(slot in whole and _holds(target, slot, recipe, arrays) for slot, recipe in changes.items()):
            for slot, recipe in _real_changes(proposal, changes, arrays):
                problem = f"already holds {describe(recipe)}, but is used like {describe(own[slot])}"
                refusal.add(slot, f"{problem}: if you loaded it so, the two layers are swapped", own[slot])
    for changes in rivals.ties:
        for slot, recipe in _real_changes(proposal, changes, arrays):
            problem = f"could take {describe(own[slot])} or {describe(recipe)}: the values do not tell"
            refusal.add(slot, problem, own[slot])


def _real_changes(proposal: Proposal, changes: Changes, arrays: Mapping[str, Array]) -> Iterator[tuple[Slot, Recipe]]:
    """Those that give a weight other values. Two untrained norms may be swapped freely."""
    for slot, recipe in changes.items():
        if not np.array_equal(proposal.recipes.get(slot, recipe).values(arrays), recipe.values(arrays)):
            yield slot, recipe


def _holds(target: LiveModel, slot: Slot, recipe: Recipe, arrays: Mapping[str, Array]) -> bool:
    held = target.read(slot.tensor)
    if held is None:
        return False
    return np.array_equal(held, cast(recipe.values(arrays).reshape(slot.shape), held.dtype.name))


def _warn(proposal: Proposal, rivals: Rivals) -> None:
    for slot, recipe in dict(next(iter(changes.items())) for changes in rivals.against_names).items():
        log.warning(
            f"The target uses {slot.name} like {describe(recipe)}. It was filled as its name says, so that the"
            " mistake shows. If the name misleads, give a mapping."
        )
    ours, theirs = proposal.free()
    forms = {slot.form for slot in theirs}
    if left := [slot.name for slot in ours if slot.is_float and slot.form in forms]:
        log.warning(
            f"The target keeps its own {', '.join(left[:3])}: no golden buffer has such a name. To copy a buffer, give"
            " a mapping."
        )


def _write(target: LiveModel, values: Mapping[Slot, Array]) -> None:
    before = target.snapshot()
    if {id(slot.tensor) for slot in values if 0 not in slot.shape} - {id(tensor) for tensor, _ in before}:
        raise MsprobeError(
            "The target has weights without memory. Put it on a device, or call it once, before copying."
        )
    try:
        for slot, array in values.items():
            target.experiments.write(slot.tensor, array)
    except BaseException:
        with target.restoring(before):
            raise
