"""Assemble the weights' updates, and their gradients as backward passes give them and as optimizers receive them."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from msprobe_core.compare.align.match.modules import flattened, record_name
from msprobe_core.compare.align.merge.assembly import Pair, relative_error
from msprobe_core.compare.align.merge.merger import Merged, Merger
from msprobe_core.compare.align.merge.weights import Sections
from msprobe_core.compare.align.structure.outline import UPDATE_SECTIONS, dotted
from msprobe_core.compare.align.structure.pieces import Piece
from msprobe_core.compare.align.structure.run import Module, Run, WeightVersions
from msprobe_core.ops.paths import without_wrappers

_SETTLED = 1e-5  # a received gradient this close needs no second look


class _Parameter(NamedTuple):
    """Each field has the target's, then the golden run's."""

    modules: tuple[Module, ...]
    """Empty if the module was never called."""
    labels: tuple[str, ...]
    names: tuple[tuple[str, ...], ...]
    """The optimizer's names for it, or for its parts."""

    @property
    def paths(self) -> tuple[str, ...]:
        return tuple(map(dotted, (module.path for module in self.modules), self.labels)) or self.labels


def merge_updates(merger: Merger) -> None:
    """In the order in which the backward pass reaches the weights."""
    left = [set(run.updated) for run in merger.runs]
    for parameter in list(_parameters(merger))[::-1]:
        ours, theirs = map(_sections, merger.runs, parameter.names)
        if ours and theirs:
            _merge_update(merger, parameter, ours, theirs)
            for unseen, names in zip(left, parameter.names):
                unseen.difference_update(names)
    merger.unassembled += sorted(left[0] | left[1])


def merge_weight_gradients(merger: Merger) -> None:
    """Where no optimizer's step was recorded."""
    for parameter in [parameter for parameter in _parameters(merger) if parameter.modules][::-1]:
        if pair := _computed(merger, parameter):
            _add_computed(merger, parameter, pair, "gradients")
        elif any(names[0] in run.contributions for run, names in zip(merger.runs, parameter.names)):
            merger.unassembled += parameter.names[0]


def _merge_update(merger: Merger, parameter: _Parameter, ours: Sections, theirs: Sections) -> None:
    module = next(iter(parameter.modules), None)
    layout = merger.layout(module, ours, theirs)
    for section in UPDATE_SECTIONS:
        if section not in ours or section not in theirs:
            for builder, path, side in zip(merger.builders, parameter.paths, (ours, theirs)):
                if section in side:
                    builder.updates[section][path] = flattened(WeightVersions((), side[section]))
        elif layout and (pair := layout.pair(ours[section], theirs[section])):
            rows = [dotted(run.update_name, section, path) for run, path in zip(merger.runs, parameter.paths)]
            merged = merger.known(ours[section], theirs[section])
            if merged is None or merged.pair.target.shape != pair.target.shape or section != "parameters":
                merged = merger.add(pair.settled(False), module, dotted(section, parameter.labels[0]), rows)
            for builder, path, tensor in zip(merger.builders, parameter.paths, merged.tensors):
                builder.updates[section][path] = tensor
            if section == "gradients" and module is not None:
                _trace(merger, parameter, merged)
        else:
            merger.unassembled += parameter.names[0]
    is_received = "gradients" in ours and "gradients" in theirs
    if not is_received and module is not None and (computed := _computed(merger, parameter)):
        _add_computed(merger, parameter, computed, "computed")


def _trace(merger: Merger, parameter: _Parameter, received: Merged) -> None:
    """Tell a wrong backward pass from a wrong reduction or clipping after it.

    What the ranks computed is no result, and a framework may have scaled or reduced it unseen. So it counts only where
    it agrees better than what the optimizer receives.
    """
    error = relative_error(*received.pair.sketches())
    if error > _SETTLED and (pair := _computed(merger, parameter)) and relative_error(*pair.sketches()) < error:
        _add_computed(merger, parameter, pair, "computed")
        return
    for builder, module, label, tensor in zip(merger.builders, parameter.modules, parameter.labels, received.tensors):
        builder.weight_gradients[module][label] = tensor


def _computed(merger: Merger, parameter: _Parameter) -> Pair | None:
    ours, theirs = (
        [Piece.joined(held, 0) for held in zip(*(run.contributions.get(name, ()) for name in names))]
        for run, names in zip(merger.runs, parameter.names)
    )
    layout = merger.weight_layout(parameter.modules[0], parameter.labels[0])
    if layout is None or (pair := layout.pair(ours, theirs, merger.runs)) is None:
        return None
    # Without an optimizer's step the gradients are the run's results, so only the loss scale is divided out.
    is_result = not all(run.updated for run in merger.runs)
    factor = merger.loss_scale if is_result or merger.factors is None else float(np.median(merger.factors))
    if factor != 1:
        pair = pair._replace(target=replace(pair.target, factors=np.full(pair.target.rows, 1 / factor)))
    return pair.settled(True)


def _add_computed(merger: Merger, parameter: _Parameter, pair: Pair, section: str) -> None:
    rows = [
        dotted(record_name(module, "parameters_grad"), label)
        for module, label in zip(parameter.modules, parameter.labels)
    ]
    merged = merger.add(pair, parameter.modules[0], dotted(section, parameter.labels[0]), rows)
    for builder, module, label, tensor in zip(merger.builders, parameter.modules, parameter.labels, merged.tensors):
        builder.weight_gradients[module][label] = tensor


def _parameters(merger: Merger) -> Iterator[_Parameter]:
    target, golden = merger.runs
    seen: set[tuple[tuple[str, ...], ...]] = set()
    for module in (module for module in target.walk() if module in merger.counterparts):
        for label, weight, other_label, other in merger.weight_pairs(module):
            names = _known_as(target, weight), _known_as(golden, other)
            if names not in seen:
                seen.add(names)
                yield _Parameter((module, merger.counterparts[module].module), (label, other_label), names)
    paired = {name for ours, _ in seen for name in ours}
    theirs = {without_wrappers(name): name for name in golden.updated}
    for name in target.updated:
        if name not in paired and (other_name := theirs.get(without_wrappers(name))):
            yield _Parameter((), (name, other_name), ((name,), (other_name,)))


def _known_as(run: Run, weight: WeightVersions) -> tuple[str, ...]:
    """An optimizer knows a tied weight by its first name."""
    if weight.names[0] in run.updated or not run.updated:
        return weight.names
    twins = (other for module in run.walk() for other in module.weights.values() if other.names[0] in run.updated)
    return next((other.names for other in twins if other.pieces[0].value == weight.pieces[0].value), weight.names)


def _sections(run: Run, names: tuple[str, ...]) -> Sections:
    parts = [run.updated.get(name, {}) for name in names]
    return {
        section: [Piece.joined(held, 0) for held in zip(*(part[section] for part in parts))]
        for section in UPDATE_SECTIONS
        if all(section in part for part in parts)
    }
