"""A quantised layer beside its partner in the other run, and how its effective weight follows that one's."""

import math
from contextlib import suppress
from functools import cached_property
from itertools import permutations

import numpy as np
from msgspec import structs

from msprobe_core.compare.graph.nodes import Graph, Observation
from msprobe_core.compare.pair.estimate import estimate
from msprobe_core.compare.pair.run import INPUTS, STATE, Side, value_of
from msprobe_core.compare.predict.operation import rms
from msprobe_core.dump.records import Call, Leaf
from msprobe_core.numerics.dtypes import Array
from msprobe_core.numerics.grouping import grouped
from msprobe_core.numerics.row_sketch import RowSketch
from msprobe_core.quantisation.faults import Fidelity, Rescaling, fidelity_of, fidelity_of_sketches, rescaling_of

_BIAS_SHARE = 0.02  # of the noise in the output
_MOST_PARTS = 4
_RELATED = 0.6  # an error. Parts that are interleaved are farther off, and are judged by their outputs
_MANY_ROWS = 16  # their sketches then measure an error better than a fingerprint does
_SCATTER = 1.4  # of an error that is known from a fingerprint


class LayerPair:
    """All the calls of one quantised module. If both runs have quantised it, `side` is that with the coarser grid."""

    def __init__(self, graph: Graph, side: Side, call: Call) -> None:
        assert call.form.quantised is not None
        pairing = graph.pairing
        self._graph = graph
        self.side, self.call, self.quantised = side, call, call.form.quantised
        self.in_target = side is pairing.target
        self.other_side = pairing.sides[self.in_target]
        self.other = self.partner_of(call)
        self.target_call = call if self.in_target else self.other
        self.weight = call.tensors("parameters")[0]
        held = self.other.tensors("parameters") if self.other else []
        self.other_weight = next((leaf for leaf in held if leaf.size == self.weight.size and leaf.is_float), None)
        self.moved_axes: set[int] = set()
        """0 if factors of its rows are undone after it, and 1 if factors of its columns are undone before it."""
        self.folded_norm: Call | None = None
        """The other run's norm that this layer has taken in."""
        self._rescalings: dict[frozenset[int], Rescaling | None] = {}

    def partner_of(self, call: Call) -> Call | None:
        pairing = self._graph.pairing
        return (pairing.partner if self.in_target else pairing.reverse).get(call)

    def input_of(self, call: Call) -> Observation | None:
        ours = call if self.in_target else self.partner_of(call)
        return self._graph.at.get(ours.tensors(*INPUTS)[0]) if ours and ours.tensors(*INPUTS) else None

    def inputs(self, call: Call) -> tuple[Array, Array] | None:
        """The saved inputs of the call and its partner, if each has a column for each column of the weight."""
        axis, found = 1 - len(self.weight.shape), []
        for side, own in ((self.side, call), (self.other_side, self.partner_of(call))):
            values = side.dump.values(own.tensors(*INPUTS)[0]) if own and own.tensors(*INPUTS) else None
            if values is None or values.ndim < -axis or values.shape[axis] != self.fan_in:
                return None
            found.append(np.moveaxis(values.astype(np.float32), axis, -1).reshape(-1, self.fan_in))
        return (found[0], found[1]) if found[0].shape == found[1].shape else None

    @property
    def fan_in(self) -> int:
        return math.prod(self.weight.shape[1:])

    @property
    def bias_noise(self) -> float:
        """A bias may be stored in the units of the integer products."""
        return _BIAS_SHARE * math.hypot(self.quantised.errors.weight, self.quantised.errors.other)

    @property
    def is_trained(self) -> bool:
        """Whether its weight has been updated, and may have drifted from the other run's."""
        held = self.target_call.tensors("parameters") if self.target_call else []
        return any(leaf in self._graph.at and self._graph.at[leaf].role == "state" for leaf in held)

    @property
    def scheme(self) -> str:
        given = self.call.tensors(*INPUTS)[:1]
        steps = self.quantised.inputs or (given[0].tensor.steps if given else None)
        words = f"{self.quantised.grid} with {steps} inputs" if steps else str(self.quantised.grid)
        if not steps and (outputs := self.call.form.output_steps):
            words += f" with {outputs.format} outputs"
        return words if self.fidelity else f"{words}, judged by its outputs alone"

    @cached_property
    def plain_fidelity(self) -> Fidelity | None:
        """None if the other run has no such weight."""
        grid = self.quantised.grid
        if (arrays := self._arrays()) is not None:
            return fidelity_of(*arrays, grid)
        return self._from_summaries(scales_rows=False) if self.other_weight else self._from_neighbours()

    @cached_property
    def fidelity(self) -> Fidelity | None:
        """Once `moved_axes` are known. None if the dumps do not tell, so that only its outputs can be judged."""
        if not self.moved_axes:
            return self.plain_fidelity
        if not self.has_tensors:
            return None if 1 in self.moved_axes else self._from_summaries(scales_rows=True)
        if self.moved_axes == {0} and (factors := self._folded_factors()) is not None and (arrays := self._arrays()):
            return fidelity_of(arrays[0], arrays[1] * factors[:, None], self.quantised.grid)
        rescaling = self.rescaling(frozenset(self.moved_axes))
        return rescaling.fidelity if rescaling else self.plain_fidelity

    @property
    def is_rounded_only(self) -> bool:
        fidelity = self.plain_fidelity
        return fidelity is None or not (fidelity.fault or fidelity.is_compensated)

    @cached_property
    def has_tensors(self) -> bool:
        return self._arrays() is not None

    def rescaling(self, axes: frozenset[int]) -> Rescaling | None:
        if axes not in self._rescalings:
            arrays = self._arrays()
            self._rescalings[axes] = arrays and rescaling_of(*arrays, self.quantised.grid, axes)
        return self._rescalings[axes]

    def _folded_factors(self) -> Array | None:
        """What the folded norm multiplies each channel by, if its vectors were saved."""
        norm, side = self.folded_norm, self.other_side
        if norm is None:
            return None
        held = {side.vocabulary.label(leaf): side.dump.values(leaf) for leaf in norm.tensors(*STATE)}
        weight, variance, eps = held.get("weight"), held.get("running_var"), side.vocabulary.settings(norm).get("eps")
        if weight is None or variance is None or eps is None or weight.shape != (self.weight.shape[0],):
            return None
        return np.asarray(weight.astype(np.float32) / np.sqrt(variance.astype(np.float32) + eps[1]))

    def _turns(self) -> list[Leaf]:
        """The effective weight in each orientation that has the other weight's shape."""
        turned = self.quantised.transposed
        leaves = [self.weight, *([structs.replace(self.weight, tensor=turned)] if turned else [])]
        return [leaf for leaf in leaves if self.other_weight and _squeezed(leaf) == _squeezed(self.other_weight)]

    def _arrays(self) -> tuple[Array, Array] | None:
        """The two as matrices with a row for each output. They are not kept, since a model has many."""
        if not (self.other_weight and self._turns() and self.weight.data_name and self.other_weight.data_name):
            return None
        with suppress(OSError, ValueError):  # the ruler reports a file that cannot be read
            rows = self.weight.shape[0]
            ours = self.side.dump.load(self.weight).astype(np.float32, copy=False).reshape(rows, -1)
            theirs = self.other_side.dump.load(self.other_weight).astype(np.float32, copy=False)
            turns = [
                theirs.reshape(rows, -1) if leaf is self.weight else theirs.reshape(-1, rows).T
                for leaf in self._turns()
            ]
            best = max(turns, key=lambda turn: np.vdot(abs(ours[:64]), abs(turn[:64])))
            return ours, np.ascontiguousarray(best)
        return None

    def _from_neighbours(self) -> Fidelity | None:
        """For a layer that one run fuses with others: from the rows of the other run's layers in its place."""
        ours, around = self.side.dump.sketch(self.weight), self.call.parent and self.partner_of(self.call.parent)
        if ours is None or len(ours.shape) != 1 or not around:
            return None
        layers = (call for call in self.other_side.children.get(around, ()) if call.tensors(*INPUTS))
        fused: list[RowSketch] = []
        for calls in grouped(layers, lambda call: value_of(call.tensors(*INPUTS)[0])).values():
            matrices = (leaf for call in calls for leaf in call.tensors("parameters") if leaf.shape[1:] == [ours.width])
            parts = [sketch for sketch in map(self.other_side.dump.sketch, matrices) if sketch is not None]
            fused += map(RowSketch.concatenate, permutations(parts)) if 0 < len(parts) <= _MOST_PARTS else []
        blocks = [
            whole[start : start + ours.rows]
            for whole in fused
            for start in range(0, whole.rows - ours.rows + 1, math.gcd(whole.rows, ours.rows))
        ]
        theirs = min(blocks, key=ours.distance, default=None)
        if theirs is None or ours.distance(theirs) > _RELATED * theirs.norm:
            return None
        return fidelity_of_sketches(ours, theirs, ours.distance(theirs), self.quantised.grid)

    def _from_summaries(self, scales_rows: bool) -> Fidelity | None:
        found = [
            self._from_sketches(leaf, scales_rows) for leaf in self._turns() if leaf is self.weight or not scales_rows
        ]
        if scales_rows and self.other and self.other_weight and self.weight.shape == self.weight.shape[::-1]:
            found = [own for own in found if own and not own.fault]  # it may be kept the other way round
        return min(filter(None, found), key=lambda fidelity: fidelity.error, default=None)

    def _from_sketches(self, weight: Leaf, scales_rows: bool) -> Fidelity | None:
        other = self.other_weight
        assert other is not None
        whole = estimate(weight, other)
        if whole.method != "fingerprints":
            return None
        sketches = self.side.dump.sketch(weight), self.other_side.dump.sketch(other)
        ours, theirs = (own.merged(len(own.shape) - 1) if own and own.shape[1:] else own for own in sketches)
        if ours is None or theirs is None or ours.shape != theirs.shape or ours.rows < _MANY_ROWS:
            distance, rows = whole.error * max(weight.norm, other.norm) / _SCATTER, map(_as_one_row, (weight, other))
            return None if scales_rows else fidelity_of_sketches(next(rows), next(rows), distance, self.quantised.grid)
        if scales_rows:
            is_turned = (ours.waves * theirs.waves.conj()).real.sum(axis=-1) < 0
            theirs *= np.where(is_turned, -ours.norms, ours.norms) / np.maximum(theirs.norms, 1e-30)
        return fidelity_of_sketches(ours, theirs, ours.distance(theirs), self.quantised.grid)

    def relative_error(self) -> float:
        fidelity = self.fidelity
        return min(2.0, (fidelity.error if fidelity else self.quantised.grid.noise) / (rms(self.weight) or 1.0))


def _as_one_row(leaf: Leaf) -> RowSketch:
    total = (leaf.statistics[2] or 0.0) * leaf.size
    return RowSketch(leaf.size, np.array([leaf.norm]), np.array([total]), np.zeros((1, 2), complex))


def _squeezed(leaf: Leaf) -> list[int]:
    return [length for length in leaf.shape if length > 1]


def layer_pairs(graph: Graph) -> dict[Call, LayerPair]:
    """By each call of a quantised layer in either run."""
    pairing, pairs = graph.pairing, {}
    for side, partners in zip(pairing.sides, (pairing.partner, pairing.reverse)):
        modules: dict[tuple[str, str], LayerPair] = {}
        for call in side.calls:
            other = partners.get(call)
            if call.form.quantised and _noise(call) >= (_noise(other) if other else 0.0) and other not in pairs:
                key = call.module, call.form.quantised.weight.origin
                pairs[call] = modules[key] = modules.get(key) or LayerPair(graph, side, call)
    return pairs


def _noise(call: Call) -> float:
    return call.form.quantised.grid.noise if call.form.quantised else 0.0
