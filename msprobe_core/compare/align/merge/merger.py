"""Walk through both runs' modules in the order of the target run, and assemble each pair of tensors once."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from msprobe_core.compare.align.match.modules import Counterpart, flattened, record_name
from msprobe_core.compare.align.match.sequences import TokenMap
from msprobe_core.compare.align.merge.activations import Activations
from msprobe_core.compare.align.merge.assembly import Pair
from msprobe_core.compare.align.merge.batch_factors import batch_factors
from msprobe_core.compare.align.merge.merged import Builder
from msprobe_core.compare.align.merge.weights import Sections, WeightLayout, is_constant, lay_out
from msprobe_core.compare.align.structure.outline import dotted, is_output
from msprobe_core.compare.align.structure.pieces import Piece
from msprobe_core.compare.align.structure.run import Module, Pieces, Run, WeightVersions
from msprobe_core.dump.records import Tensor
from msprobe_core.numerics.dtypes import Array


class Merged(NamedTuple):
    """A pair of tensors, where it first appears."""

    pair: Pair
    module: Module | None
    """Of the target; None for a parameter whose module was never called."""
    place: str
    """As in the forward record; or a weight's label after a section of the optimizer's step, or after `computed`."""
    is_gradient: bool
    tensors: tuple[Tensor, Tensor]


class Merger:
    def __init__(self, target: Run, golden: Run, tokens: TokenMap, counterparts: dict[Module, Counterpart]) -> None:
        self.runs, self.tokens, self.counterparts = (target, golden), tokens, counterparts
        self.builders = Builder(target), Builder(golden)
        self.activations = Activations(self.runs, tokens)
        self.merged: dict[str, Merged] = {}
        """By the target's origin, in the order of the run."""
        self.rows: dict[str, str | None] = {}
        """The golden row of each forward row that has another place in its record."""
        self.unassembled: list[str] = []
        """The weights whose pieces do not fit together."""
        self.judged_by_outputs: list[str] = []
        """The weights of inference that are packed for a kernel, or are tables that one run has padded."""
        self.factors: Array | None = None
        """For each token, how many times the golden gradients its batch's are."""
        self.loss_scale = (target.files.header.loss_scale or 1.0) / (golden.files.header.loss_scale or 1.0)
        """The target's over the golden run's."""
        self._known: dict[Hashable, Merged | None] = {}
        self._layouts: dict[Hashable, WeightLayout | None] = {}
        self._rearranged: set[Module] = set()

    @cached_property
    def outermost(self) -> Module:
        """The module whose outputs are the target's results. It may lie inside a wrapper that the golden run lacks."""
        module = self.runs[0].roots[-1]
        while module not in self.counterparts and module.children:
            module = module.children[-1]
        return module

    def merge_passes(self) -> None:
        target = self.runs[0]
        for module in (module for module in target.walk() if module in self.counterparts):
            self._lay_out(module)
        for root in target.roots:
            self._forward(root)
        for root in reversed(target.roots):
            self._backward(root)
        paired = {
            id(weight) for module in self.counterparts for pair in self.weight_pairs(module) for weight in pair[1::2]
        }
        for run, builder in zip(self.runs, self.builders):
            for module in run.walk():
                lone = {label: weight for label, weight in module.weights.items() if id(weight) not in paired}
                builder.tensors[module] |= {f"parameters.{label}": flattened(pieces) for label, pieces in lone.items()}

    def weight_pairs(self, module: Module) -> Iterator[tuple[str, WeightVersions, str, WeightVersions]]:
        other = self.counterparts[module]
        for label, other_label in other.labels.items():
            yield label, module.weights[label], other_label, other.module.weights[other_label]

    def layout(self, module: Module | None, ours: Sections, theirs: Sections) -> WeightLayout | None:
        """A bias follows the rows of its matrix, but as one row it cannot be put in their order."""
        weights = [next(iter(side.values())) for side in (ours, theirs)]
        key = *map(_values, weights), is_constant(weights[0]) and "gradients" in ours
        if key not in self._layouts:
            is_fused = module is not None and bool(module.parts or self.counterparts[module].module.parts)
            self._layouts[key] = lay_out(self.runs, (ours, theirs), is_fused)
        layout = self._layouts[key]
        if layout is not None and len(layout.shape) == 1 and module in self._rearranged:
            return replace(layout, is_unordered=True)
        return layout

    def weight_layout(self, module: Module, label: str) -> WeightLayout | None:
        other = self.counterparts[module]
        ours, theirs = module.weights[label], other.module.weights[other.labels[label]]
        return self.layout(module, {"parameters": ours.pieces}, {"parameters": theirs.pieces})

    def known(self, ours: list[Piece], theirs: list[Piece]) -> Merged | None:
        return self._known.get((_values(ours), _values(theirs)))

    def add(
        self, pair: Pair, module: Module | None, place: str, rows: Sequence[str], is_gradient: bool = False
    ) -> Merged:
        """`rows` become the two tensors' origins."""
        ours, theirs = map(Builder.tensor, self.builders, pair[:2], pair.sketches(), rows)
        is_gradient = is_gradient or place.startswith(("gradients", "computed"))
        merged = self.merged[rows[0]] = Merged(pair, module, place, is_gradient, (ours, theirs))
        return merged

    def _lay_out(self, module: Module) -> None:
        """The matrix first, which shows whether the outputs are in another order."""
        labels = self.counterparts[module].labels
        for label in sorted(labels, key=lambda label: len(module.weights[label].pieces[0].shape), reverse=True):
            if (layout := self.weight_layout(module, label)) is None:
                names = self.judged_by_outputs if self._outputs_suffice(module, label) else self.unassembled
                names += module.weights[label].names
            elif layout.is_rearranged and module not in self._rearranged:
                self._rearranged.add(module)
                self.activations.interleaved.update(layout.shape[:1] if layout.order is not None else layout.shape)

    def _outputs_suffice(self, module: Module, label: str) -> bool:
        other = self.counterparts[module]
        ours, theirs = module.weights[label].pieces[0], other.module.weights[other.labels[label]].pieces[0]
        looks_up = all(not piece.is_float for piece in module.calls[0].inputs.values())
        is_padded = looks_up and len(ours.shape) == 2 and ours.shape[1:] == theirs.shape[1:]
        return (is_padded or ours.is_unread or theirs.is_unread) and any(run.is_inference for run in self.runs)

    def _forward(self, module: Module) -> None:
        if module in self.counterparts:
            self._merge_settings(module)
            self._merge_activations(module, outputs=False, is_gradient=False)
            self._merge_weights(module)
        for child in module.children:
            self._forward(child)
        if module in self.counterparts:
            self._merge_activations(module, outputs=True, is_gradient=False)

    def _backward(self, module: Module) -> None:
        if module in self.counterparts:
            self._merge_activations(module, outputs=True, is_gradient=True)
        for child in reversed(module.children):
            self._backward(child)
        if module in self.counterparts:
            self._merge_activations(module, outputs=False, is_gradient=True)

    def _merge_settings(self, module: Module) -> None:
        """A rank's setting counts if it differs from the other run's. Counts, such as of heads, are a shard's."""
        other = self.counterparts[module].module
        for builder, own, opposite in zip(self.builders, (module, other), (other, module)):
            known = opposite.calls[0].settings
            items = [item for call in own.calls for item in call.settings.items()]
            settings: dict[str, Any] = dict(items) | {key: value for key, value in items if known.get(key) != value}
            builder.settings[own] = {
                key: value
                for key, value in settings.items()
                if type(value) is float or key == "training" or value == known.get(key) or type(value) is str
            }

    def _merge_weights(self, module: Module) -> None:
        other = self.counterparts[module].module
        for label, weight, other_label, other_weight in self.weight_pairs(module):
            key = _values(weight.pieces), _values(other_weight.pieces)
            places = f"parameters.{label}", f"parameters.{other_label}"
            if key not in self._known:
                layout = self.weight_layout(module, label)
                pair = layout.pair(weight.pieces, other_weight.pieces) if layout else None
                rows = dotted(record_name(module), places[0]), dotted(record_name(other), places[1])
                self._known[key] = pair and self.add(pair.settled(False), module, places[0], rows)
            for builder, own, place, tensor in zip(self.builders, (module, other), places, self._tensors(key)):
                builder.tensors[own][place] = tensor

    def _tensors(self, key: Hashable) -> tuple[Tensor, ...]:
        merged = self._known[key]
        return () if merged is None else merged.tensors

    def _merge_activations(self, module: Module, outputs: bool, is_gradient: bool) -> None:
        other = self.counterparts[module].module
        is_result = outputs and not is_gradient and module is self.outermost
        takers = self.tokens.target.position_taker, self.tokens.golden.position_taker
        for number, places in enumerate(_places(module, other, outputs, is_result)):
            ours, theirs = (own.gradients if is_gradient else own.tensors for own in (module, other))
            is_wanted = not is_gradient or places[0] in self.builders[0].tensors[module]
            if not (is_wanted and places[0] in ours and places[1] in theirs):
                continue
            held = ours[places[0]], theirs[places[1]]
            key: Hashable = tuple(map(_all_values, held))
            if not (number or is_result or is_gradient):
                key = self._sum_of_terms(module, places, key)
            known = self._known.get(key)
            if is_result and known and None in (known.pair.target.chosen, known.pair.golden.chosen):
                key = key, "result"  # a partial sum that leaves the model is wrong
            if key not in self._known:
                # Further inputs, such as rotary angles, may follow the positions too.
                is_positional = not module.children and (module in takers or other in takers) if outputs else number > 0
                pair = self.activations.pair(*held, is_positional, is_gradient)
                pair = pair and pair.settled(may_be_partial=not is_result)
                self._known[key] = pair and self._add_activation(pair, module, places, is_gradient)
            for builder, own, place, tensor in zip(self.builders, (module, other), places, self._tensors(key)):
                (builder.gradients if is_gradient else builder.tensors)[own][place] = tensor
            if places[0] != places[1] and not is_gradient and self._known[key]:
                self.rows[dotted(record_name(module), places[0])] = dotted(record_name(other), places[1])

    def _sum_of_terms(self, module: Module, places: tuple[str, str], key: Hashable) -> Hashable:
        """One run may hand on two terms where the other has their sum, as when the next norm adds the residual.

        Returns the key of that sum if it is nearer to the other run's tensor than the first term is, and else `key`.
        """
        modules = module, self.counterparts[module].module
        spares = [_second_term(own, place, other) for own, place, other in zip(modules, places, modules[::-1])]
        if (spares[0] is None) == (spares[1] is None):
            return key
        which = int(spares[0] is None)
        held = [own.tensors[place] for own, place in zip(modules, places)]
        terms = [spare or pieces for spare, pieces in zip(spares, held)]
        sum_key = key, _all_values(terms[which])
        if sum_key not in self._known:
            first, second = (self.activations.pair(ours, theirs, False, False) for ours, theirs in (held, terms))
            total = first.plus(which, second) if first and second else None
            if first is None or total is None or total.error >= first.error:
                return key
            self._known[sum_key] = self._add_activation(total.settled(True), module, places, False)
        return sum_key

    def _add_activation(self, pair: Pair, module: Module, places: tuple[str, str], is_gradient: bool) -> Merged:
        modules = module, self.counterparts[module].module
        ours, theirs = (
            builder.gradient_row(own, place) if is_gradient else dotted(record_name(own), place)
            for builder, own, place in zip(self.builders, modules, places)
        )
        if is_gradient and pair.tokens is not None:
            if self.factors is None:
                self.factors = batch_factors(pair, self.tokens, self.loss_scale)
            if np.any(self.factors != 1):
                pair = pair._replace(target=replace(pair.target, factors=1 / self.factors[pair.tokens])).settled(True)
        return self.add(pair, module, places[0], (ours, theirs), is_gradient)


def _values(pieces: Iterable[Piece]) -> Hashable:
    return tuple(piece.value for piece in pieces)


def _all_values(tensor: Pieces) -> Hashable:
    return _values(chain.from_iterable(tensor.values()))


def _second_term(module: Module, place: str, other: Module) -> Pieces | None:
    """The next tensor among the inputs or outputs, if it has the shape of that at `place` and the other has no such."""
    places = [at for at in module.tensors if is_output(at) == is_output(place)]
    for following in places[places.index(place) + 1 :][:1]:
        first, second = module.tensors[place], module.tensors[following]
        is_alike = first.keys() == second.keys() and all(first[at][0].shape == second[at][0].shape for at in first)
        if is_alike and _is_float(second) and following not in other.tensors:
            return second
    return None


def _places(module: Module, other: Module, outputs: bool, with_integers: bool) -> list[tuple[str, str]]:
    """Tensors at the same place are partners, and so are the first ones, however they are passed."""
    ours, theirs = (
        [
            place
            for place, pieces in own.tensors.items()
            if is_output(place) == outputs and (with_integers or _is_float(pieces))
        ]
        for own in (module, other)
    )
    firsts = [(ours[0], theirs[0])] if ours and theirs and ours[0] not in theirs and theirs[0] not in ours else []
    return firsts + [(place, place) for place in ours if place in theirs]


def _is_float(pieces: Pieces) -> bool:
    return next(iter(pieces.values()))[0].is_float
