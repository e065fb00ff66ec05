"""What the grids of a run add to the bounds of its values, and which of its quantisers are at fault."""

import math
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from msprobe_core.compare.graph.nodes import Graph, Node, Observation, Terms, Unpaired
from msprobe_core.compare.pair.run import INPUTS, value_of
from msprobe_core.compare.predict import constants as c
from msprobe_core.compare.predict.operation import rms
from msprobe_core.compare.predict.precision import Precision
from msprobe_core.compare.predict.quantised.faults import clipping, ends_of, output_fault, own_fault
from msprobe_core.compare.predict.quantised.layers import LayerPair, layer_pairs
from msprobe_core.compare.predict.quantised.moved_scales import MovedScales, find_moved_scales
from msprobe_core.dump.records import Call, Leaf
from msprobe_core.ops.traits import Trait
from msprobe_core.quantisation.activations import Steps
from msprobe_core.quantisation.faults import Fault

_DIRECTION_GAIN = 3.0  # all tokens meet the same errors of a weight, so its noise has more of a direction
_SMALL_ROW = 2.0  # a row that is so many times smaller than the rest; the bound of a row has room for less
_COMPENSATED_MARGIN = 1.3  # a weight with more than its rounding error must give outputs with no more


class BlamedCall(NamedTuple):
    call: Call
    """Of the target."""
    fault: Fault


class Quantisation:
    """Of two paired runs. It is false if neither has a grid."""

    def __init__(self, graph: Graph, precision: Precision) -> None:
        self._graph, self._precision = graph, precision
        self.layers = layer_pairs(graph)
        self._steps: list[dict[Hashable, Leaf]] = [
            {value_of(leaf): leaf for call in reversed(side.calls) if (leaf := rounded_output(call))}
            for side in graph.pairing.sides
        ]
        """In each run, the output in which each value with steps first has them."""
        if not self.layers and len({leaf.call.module for steps in self._steps for leaf in steps.values()}) < 2:
            self._steps = [{}, {}]  # one place that rounds is a slip, as a stray cast is
        self._makers: list[dict[Hashable, Call]] = [{}, {}]
        """In each run, the quantised call that made each value."""
        self._weights: dict[Node, LayerPair] = {}
        self.moved = find_moved_scales(graph, precision, self.layers) if self.layers else MovedScales()
        self.faults: dict[Observation, BlamedCall] = {}
        """By the first value that each reaches."""
        self._own_faults: dict[Call, Fault | None] = {}
        self._has_unpaired = any(pair.other_weight is None for pair in self.layers.values())
        for call, pair in self.layers.items():
            self._makers[not pair.in_target].update((value_of(leaf), call) for leaf in call.tensors("output"))
            held = pair.target_call.tensors("parameters") if pair.target_call else []
            self._weights.update((graph.at[leaf], pair) for leaf in held if leaf in graph.at)

    def __bool__(self) -> bool:
        return bool(self.layers or any(self._steps))

    def schemes(self) -> dict[str, str]:
        """In words, by the path of each quantised layer."""
        if not self.layers:
            made = [(leaf, which) for which, steps in enumerate(self._steps) for leaf in steps.values()]
            return {
                leaf.call.module: f"{steps.format} outputs"
                for leaf, which in made
                if (steps := self.steps_of(leaf, which))
            }
        prefixes = {True: "", False: "in the golden run, "}
        return {
            (pair.target_call or pair.call).module: prefixes[pair.in_target] + pair.scheme
            for pair in self.layers.values()
        }

    def steps_of(self, leaf: Leaf | None, which: int = 0) -> Steps | None:
        """Of a tensor of the target (0) or the golden run (1)."""
        if leaf is None:
            return None
        made = self._steps[which].get(value_of(leaf))
        return leaf.tensor.steps if made is None else made.tensor.steps or made.call.form.output_steps

    def is_rectified(self, value: Observation) -> bool:
        """Whether a quantised call has made it, and a ReLU may have been fused with that."""
        leaf = value.target
        is_made = leaf is not None and (value_of(leaf) in self._makers[0] or self.steps_of(leaf) is not None)
        return is_made and value.leaf.statistics[1] == 0 and value.error <= value.allowed

    def noise_of(self, leaf: Leaf, which: int = 0) -> float:
        """What the call that made a value has added to it by quantising, relative to its norm."""
        steps, call = self.steps_of(leaf, which), self._makers[which].get(value_of(leaf))
        errors = call and call.form.quantised and call.form.quantised.errors
        own = (errors.weight, errors.other) if errors else ()
        return min(2.0, math.hypot(steps.noise if steps else 0.0, *own) / (rms(leaf) or math.inf))

    def noise_in(self, leaf: Leaf, is_replaced: bool) -> float:
        """What a tensor of an isolated target holds. A golden value that took its place has only its steps."""
        value, steps = self._graph.at.get(leaf), self.steps_of(leaf)
        if is_replaced:
            return steps.noise / (rms(leaf) or math.inf) if steps else 0.0
        if value is None:
            return self.noise_of(leaf)
        own = value.carried if value in self.moved.values else self.noise_of(leaf)
        return max(own, self.noise_of(value.golden, 1) if value.golden else 0.0)

    def pass_on(self, node: Unpaired) -> None:
        if node.gradient is None and node.carried != 1:
            node.carried = math.hypot(node.carried, self.noise_of(node.leaf, not node.in_target))

    def widen(self, value: Observation) -> None:
        """Put the term `quantisation` into a bound that knows only of rounding."""
        if value in self._weights or value in self.moved.weights:
            self._widen_weight(value)
        elif value.role == "weight" and (steps := _stored_steps(value)):
            self._allow(value, replace(value.terms, quantisation=steps))
        elif value in self.moved.values:
            value.is_hidden = True
            self._allow(value, Terms(quantisation=math.inf))
        elif value.phase == "forward" and value.target and value.golden and value.leaf.is_float and value.error:
            self._widen_activation(value, value.target, value.golden)
        if (
            value.departure
            and value.drift > self._precision.rounding
            and value.departure.size < _DIRECTION_GAIN * value.departure.bound
        ):
            value.departure = None
        if value.phase == "forward" and value.role not in ("weight", "state"):
            self._blame(value)

    def carried_by(self, value: Observation) -> float | None:
        """For a value that differs by design: the error that it hands on, which is not its own difference."""
        if value in self.moved.weights:
            return 0.0
        if (pair := self._weights.get(value)) is not None:
            return 0.0 if pair.moved_axes or (pair.fidelity and pair.fidelity.fault) else value.error
        if value not in self.moved.values or value.target is None or value.golden is None:
            return None
        inherited = value.inherited
        for which, leaf in enumerate((value.target, value.golden)):
            if (call := self._makers[which].get(value_of(leaf))) is not None:
                return math.hypot(self._inherited(call, rms(leaf)), self.noise_of(leaf, which))
        return math.hypot(inherited, self.noise_of(value.target))

    def _widen_weight(self, value: Observation) -> None:
        """A fault of a quantised weight is its layer's. A bias keeps its own bound, but for its steps."""
        pair = self._weights.get(value)
        if pair is None or value.leaf.size == pair.weight.size or 0 in pair.moved_axes:
            if pair is not None and value.leaf.size == pair.weight.size:
                value.error = pair.relative_error()
            self._allow(value, Terms(quantisation=math.inf))
        else:
            steps = pair.bias_noise / (rms(value.golden or value.leaf) or math.inf)
            steps = min(steps, c.LARGEST_OUTPUT_ERROR) + 2 * c.TF32 + _stored_steps(value)
            self._allow(value, replace(value.terms, quantisation=steps))

    def _widen_activation(self, value: Observation, target: Leaf, golden: Leaf) -> None:
        size, maker = max(rms(target), rms(golden)), self._maker(value)
        steps = self.steps_of(target), self.steps_of(golden, 1)
        of_small_rows = self._error_of_small_rows(value)
        if not size or not (maker or any(steps) or of_small_rows) or (all(steps) and not (maker or value.inherited)):
            return
        margin = c.MARGIN if value.difference.method in ("tensors", "sketches") else c.FINGERPRINT_MARGIN
        margin *= c.SCATTER_GAIN if value.leaf.size < c.FEW_ELEMENTS else 1.0
        terms = [_steps_term(own, other, margin) for own, other in zip(steps, (golden, target)) if own]
        if maker is not None:
            own = math.hypot(*terms, self._layer_term(maker, self.layers[maker], margin)) / size
            self._allow(value, Terms(margin * self._inherited(maker, size), value.terms.rounding, quantisation=own))
        elif self._is_substitute(value):
            self._allow(value, Terms(quantisation=math.inf))
        else:
            self._allow(
                value, replace(value.terms, quantisation=math.hypot(*terms, margin * of_small_rows * size) / size)
            )

    def _error_of_small_rows(self, value: Observation) -> float:
        """Steps give each row the same absolute error. A norm scales that up in a small row, such as a class token."""
        side = self._graph.pairing.target
        if value.role != "output" or side.op(value.call) not in ("layernorm", "rmsnorm"):
            return 0.0
        given = next(map(self._graph.at.get, value.call.tensors(*INPUTS)), None)
        if given is None or given.golden is None or not (self.steps_of(given.target) or self.steps_of(given.golden, 1)):
            return 0.0
        dump = self._graph.pairing.golden.dump
        sketch = dump.sketch(dump.with_sketch(given.golden))
        if sketch is None or not sketch.norm:
            return 0.0
        error = given.carried * sketch.norm / math.sqrt(sketch.rows)  # of one row
        errors = error / np.hypot(sketch.norms, error or 1.0)
        return float(np.sqrt(np.mean(errors**2))) if errors.max() > _SMALL_ROW * given.carried else 0.0

    def _maker(self, value: Observation) -> Call | None:
        """The quantised call whose output the value is, or a part of, as with a layer that is fused in one run."""
        for makers, leaf in zip(self._makers, (value.target, value.golden)):
            if leaf is not None and value_of(leaf) in makers:
                return makers[value_of(leaf)]
        for node in self._unpaired_layers(value):
            side, gap = self.layers[node.call].side, (own for own in value.gap() if isinstance(own, Unpaired))
            later = [own.call for own in gap if own.in_target == node.in_target and own.call.index > node.call.index]
            if all(side.traits(call) & (Trait.REARRANGING | Trait.CAST) for call in later):
                return node.call
        return None

    def _unpaired_layers(self, value: Observation) -> list[Unpaired]:
        gap = value.gap() if self._has_unpaired else []
        return [node for node in gap if isinstance(node, Unpaired) and node.call in self.layers]

    def _blame(self, value: Observation) -> None:
        maker, made = self._maker(value), value.target and self._steps[0].get(value_of(value.target))
        for call in ([maker] if maker else []) + [node.call for node in self._unpaired_layers(value)]:
            pair, is_new = self.layers[call], call not in self._own_faults
            if is_new:
                self._own_faults[call] = own_fault(pair, call, self.moved, self.layers.values())
            if (fault := self._own_faults[call]) is not None:
                self._add_fault(value, pair, call, fault if is_new else None)
                return
        if not value.is_beyond_bound or value.golden is None:
            return
        if made and (steps := self.steps_of(made)) and (fault := clipping("output", steps, value.golden, value.error)):
            self.faults[value] = BlamedCall(made.call, fault)
        elif maker and (fault := output_fault(self.layers[maker], maker, self.moved, value)):
            self._own_faults[maker] = fault
            self._add_fault(value, self.layers[maker], maker, fault)

    def _add_fault(self, value: Observation, pair: LayerPair, call: Call, fault: Fault | None) -> None:
        """Without one, the layer has been blamed already, and its output is paired again."""
        if fault is None:
            self._allow(value, Terms(quantisation=math.inf))
        elif pair.in_target:
            self.faults[value] = BlamedCall(call, fault)
        else:
            fault = fault._replace(message=f"in the golden run, which is the quantised one, {fault.message}")
            self.faults[value] = BlamedCall(pair.partner_of(call) or value.call, fault)

    def _is_substitute(self, value: Observation) -> bool:
        """Whether isolation has made it, by rounding a golden value to the steps of one that was judged."""
        side = self._graph.pairing.target
        return side.dump.header.isolated and value_of(value.leaf) not in side.producers

    def _layer_term(self, call: Call, pair: LayerPair, margin: float) -> float:
        assert call.form.quantised is not None
        errors, fidelity, noise = call.form.quantised.errors, pair.fidelity, pair.quantised.grid.noise
        other = pair.partner_of(call)
        finer = other.form.quantised.errors if other and other.form.quantised else None
        weight = margin * errors.weight
        if fidelity and fidelity.is_compensated:
            weight *= _COMPENSATED_MARGIN / c.MARGIN
        elif fidelity and noise:  # an observer that clips adds to the noise
            weight *= max(1.0, fidelity.error / noise)
            # The largest weights, which it clips, often meet the largest inputs.
            peak = max(map(abs, ends_of(call.tensors(*INPUTS)[0]))) if call.tensors(*INPUTS)[0].is_float else 0.0
            weight = math.hypot(weight, fidelity.clipping * math.sqrt(pair.fan_in) * peak)
        return math.hypot(
            weight, margin * errors.other, margin * math.hypot(finer.weight, finer.other) if finer else 0.0
        )

    def _inherited(self, call: Call, size: float) -> float:
        """The error of a quantised layer's input passes its weight as it does any matrix."""
        pair, leaf = self.layers[call], call.tensors(*INPUTS)[0]
        given = pair.input_of(call) or self._graph.values[not pair.in_target].get(value_of(leaf))
        if given is None or not leaf.is_float:
            return given.carried if given else 0.0
        gain = rms(leaf) * rms(pair.weight) * math.sqrt(pair.fan_in) / (size or 1.0)
        return max(given.carried * max(gain, c.LEAST_GAIN), given.row_error * c.LEAST_GAIN, given.bias)

    def _allow(self, value: Observation, terms: Terms) -> None:
        """The errors of a grid are the same for each token, and so may have any direction."""
        value.set_terms(terms, are_noise=True)
        value.departure, value.row_allowed = None, math.inf
        if value.role != "weight" and value.error <= value.allowed < math.inf:
            value.magnified = max(value.magnified, value.error)


def rounded_output(call: Call) -> Leaf | None:
    leaves = call.leaves
    if not leaves or not (call.form.output_steps or leaves[-1].tensor.steps):
        return None
    return next(iter(call.tensors("output")), None)


def _stored_steps(weight: Observation) -> float:
    """A call whose output lies on static steps may hold its vectors in 8 bits too, such as a norm's weight."""
    leaf = weight.leaf
    if weight.call.form.output_steps is None or not leaf.norm:
        return 0.0
    return c.FINGERPRINT_MARGIN * Steps.dynamic(8).noise_between(-leaf.peak, leaf.peak) / rms(leaf)


def _steps_term(steps: Steps, other: Leaf, margin: float) -> float:
    return max(margin * steps.noise, steps.tolerated_clipping(*ends_of(other), rms(other)))
