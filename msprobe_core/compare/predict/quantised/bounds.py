"""What the grids of a run add to the bounds of its values, and which of its quantisers are at fault."""

import math
from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np

from msprobe_core.compare.comparators import Objection
from msprobe_core.compare.graph.nodes import Graph, Node, Observation, Terms, Unpaired
from msprobe_core.compare.pair.run import INPUTS, value_of
from msprobe_core.compare.predict import constants as c
from msprobe_core.compare.predict.operation import rms
from msprobe_core.compare.predict.precision import Precision
from msprobe_core.compare.predict.quantised.layers import LayerPair, channels_of, fan_in, layer_pairs
from msprobe_core.compare.predict.quantised.moved_scales import MovedScales, find_moved_scales
from msprobe_core.dump.records import Call, Leaf
from msprobe_core.quantisation.activations import Steps
from msprobe_core.quantisation.faults import Fault

_COMPENSATED_MARGIN = 1.3  # a weight with more than its rounding error must give outputs with no more
_BIAS_SHARE = 0.02  # of the noise in the output: a bias may be stored in the units of the integer products
_LEAST_MISMATCH = 0.02  # between the factors in two layers, of which one is estimated through the noise


@dataclass(frozen=True)
class QuantiserObjection(Objection):
    kind: str = ""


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
        self._makers: list[dict[Hashable, Call]] = [{}, {}]
        """In each run, the quantised call that made each value."""
        self._weights: dict[Node, LayerPair] = {}
        self.moved = find_moved_scales(graph, precision, self.layers) if self.layers else MovedScales()
        self.objections: dict[Call, list[Objection]] = {}
        """By the target's call."""
        for call, pair in self.layers.items():
            self._makers[not pair.in_target].update((value_of(leaf), call) for leaf in call.tensors("output"))
            held = pair.target_call.tensors("parameters") if pair.target_call else []
            self._weights.update((graph.at[leaf], pair) for leaf in held if leaf in graph.at)
            if fault := self._fault(call, pair):
                self._object(call, pair, fault)

    def __bool__(self) -> bool:
        return bool(self.layers or any(self._steps))

    def schemes(self) -> dict[str, str]:
        """In words, by the path of each quantised layer."""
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

    def maker_of_steps(self, leaf: Leaf) -> Call | None:
        made = self._steps[0].get(value_of(leaf))
        return None if made is None else made.call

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
            self._allow(value, value.terms._replace(quantisation=steps))
        elif value in self.moved.values:
            value.is_hidden = True
            self._allow(value, Terms(quantisation=math.inf))
        elif value.phase == "forward" and value.target and value.golden and value.leaf.is_float and value.error:
            self._widen_activation(value, value.target, value.golden)

    def carried_by(self, value: Observation) -> float | None:
        """For a value that differs by design: the error that it hands on, which is not its own difference."""
        if value in self.moved.weights or value in self._weights:
            return 0.0 if value in self.moved.weights or self._weights[value].moved_axes else value.error
        if value not in self.moved.values or value.target is None or value.golden is None:
            return None
        inherited = value.inherited
        for which, leaf in enumerate((value.target, value.golden)):
            if (call := self._makers[which].get(value_of(leaf))) is not None:
                return math.hypot(self._inherited(call, rms(leaf)), self.noise_of(leaf, which))
        return math.hypot(inherited, self.noise_of(value.target))

    def _widen_weight(self, value: Observation) -> None:
        """A fault of a quantised weight is an objection to its layer. A bias keeps its own bound, but for its steps."""
        pair = self._weights.get(value)
        if pair is None or value.leaf.size == pair.weight.size or 0 in pair.moved_axes:
            if pair is not None and value.leaf.size == pair.weight.size:
                value.error = pair.relative_error()
            self._allow(value, Terms(quantisation=math.inf))
        else:
            errors = pair.quantised.errors
            steps = (
                _BIAS_SHARE * math.hypot(errors.weight, errors.other) / (rms(value.golden or value.leaf) or math.inf)
            )
            steps = min(steps, c.LARGEST_OUTPUT_ERROR) + 2 * c.TF32 + _stored_steps(value)
            self._allow(value, value.terms._replace(quantisation=steps))

    def _widen_activation(self, value: Observation, target: Leaf, golden: Leaf) -> None:
        size = max(rms(target), rms(golden))
        makers = [call for makers, leaf in zip(self._makers, (target, golden)) if (call := makers.get(value_of(leaf)))]
        steps = self.steps_of(target), self.steps_of(golden, 1)
        if not size or not (makers or any(steps)) or (all(steps) and not (makers or value.inherited)):
            return
        margin = c.MARGIN if value.difference.method in ("tensors", "sketches") else c.FINGERPRINT_MARGIN
        margin *= c.SCATTER_GAIN if value.leaf.size < c.FEW_ELEMENTS else 1.0
        terms = [_steps_term(own, other, margin) for own, other in zip(steps, (golden, target)) if own]
        if makers:
            pair = self.layers[makers[0]]
            own = math.hypot(*terms, self._layer_term(makers[0], pair, margin)) / size
            self._allow(value, Terms(margin * self._inherited(makers[0], size), value.terms.rounding, quantisation=own))
            self._check_output(value, makers[0], pair)
        elif self._is_substitute(value):
            self._allow(value, Terms(quantisation=math.inf))
        else:
            self._allow(value, value.terms._replace(quantisation=math.hypot(*terms) / size))

    def _is_substitute(self, value: Observation) -> bool:
        """Whether isolation has made it, by rounding a golden value to the steps of one that was judged."""
        side = self._graph.pairing.target
        return side.dump.header.isolated and value_of(value.leaf) not in side.producers

    def _layer_term(self, call: Call, pair: LayerPair, margin: float) -> float:
        assert call.form.quantised is not None
        errors, fidelity, noise = call.form.quantised.errors, pair.fidelity, pair.quantised.grid.noise
        other = self._partner(call, pair)
        finer = other.form.quantised.errors if other and other.form.quantised else None
        weight = margin * errors.weight
        if fidelity and fidelity.is_compensated:
            weight *= _COMPENSATED_MARGIN / c.MARGIN
        elif fidelity and noise:  # an observer that clips adds to the noise
            weight *= max(1.0, fidelity.error / noise)
        return math.hypot(
            weight, margin * errors.other, margin * math.hypot(finer.weight, finer.other) if finer else 0.0
        )

    def _inherited(self, call: Call, size: float) -> float:
        """The error of a quantised layer's input passes its weight as it does any matrix."""
        given = self._input_of(call)
        if given is None or not given.leaf.is_float:
            return given.carried if given else 0.0
        pair = self.layers[call]
        gain = rms(call.tensors(*INPUTS)[0]) * rms(pair.weight) * math.sqrt(fan_in(pair)) / (size or 1.0)
        return max(given.carried * max(gain, c.LEAST_GAIN), given.row_error * c.LEAST_GAIN, given.bias)

    def _input_of(self, call: Call) -> Observation | None:
        ours = call if self.layers[call].in_target else self._graph.pairing.reverse.get(call)
        return self._graph.at.get(ours.tensors(*INPUTS)[0]) if ours and ours.tensors(*INPUTS) else None

    def _partner(self, call: Call, pair: LayerPair) -> Call | None:
        return (self._graph.pairing.partner if pair.in_target else self._graph.pairing.reverse).get(call)

    def _allow(self, value: Observation, terms: Terms) -> None:
        """The errors of a grid are the same for each token, and so may have any direction."""
        value.set_terms(terms, are_noise=True)
        value.departure, value.row_allowed = None, math.inf
        if value.role != "weight" and value.error <= value.allowed < math.inf:
            value.magnified = max(value.magnified, value.error)

    def _check_output(self, value: Observation, call: Call, pair: LayerPair) -> None:
        """Name what only the output shows. One that is merely too far off at the layer itself is left to the search."""
        ours = call if pair.in_target else self._partner(call, pair)
        steps, fidelity = self.steps_of(value.target), pair.fidelity
        low, high = (value.golden.statistics[at] or 0.0 for at in (1, 0)) if value.golden else (0.0, 0.0)
        off = f"its output is off by {value.error:.1e}, where its grids and its input explain {value.allowed:.1e}"
        if fault := self._mismatch(call, pair):
            self._object(call, pair, fault)
        elif value.error <= value.allowed or (steps and steps.cuts(low, high)):
            pass
        elif fault := self._clipped_input(call, value.error):
            self._object(call, pair, fault)
        elif fidelity and fidelity.is_compensated:
            ratio = fidelity.error / pair.quantised.grid.noise
            self._object(
                call, pair, Fault("error", f"its weight has {ratio:.1f} times the error of rounding, and {off}")
            )
        elif pair.moved_axes:
            how = "with the layer before it, into which its scales were moved" if 1 in pair.moved_axes else ""
            self._object(call, pair, Fault("error", f"{how or 'with the norm that is folded into it'}, {off}"))
        if ours in self.objections and value.call is not ours:  # the same fault, where the output is paired again
            self._allow(value, Terms(quantisation=math.inf))

    def _mismatch(self, call: Call, pair: LayerPair) -> Fault | None:
        """The factors in a layer's columns, applied to its input, must give the other run's input."""
        rescaling = pair.rescaling(frozenset(pair.moved_axes)) if 1 in pair.moved_axes else None
        given = self._input_of(call)
        if rescaling is None or rescaling.rows is not None or given is None or not (given.target and given.golden):
            return None
        axis, leaves = 1 - len(pair.weight.shape), (given.target, given.golden)
        arrays = [channels_of(side.dump, leaf, axis) for side, leaf in zip(self._graph.pairing.sides, leaves)]
        ours, theirs = arrays if pair.in_target else arrays[::-1]
        if ours is None or theirs is None or ours.shape != theirs.shape or fan_in(pair) != ours.shape[1]:
            return None
        unscaled = ours if rescaling.columns is None else ours * rescaling.columns
        errors = np.linalg.norm(unscaled - theirs, axis=0) / np.maximum(np.linalg.norm(theirs, axis=0), 1e-30)
        noise = pair.relative_error()
        bound = c.GAIN * given.carried + 3 * noise / math.sqrt(pair.weight.shape[0]) + 2 * noise**2 + _LEAST_MISMATCH
        # A column that is small beside the steps shows its factor badly.
        sizes = np.ones(len(errors)) if rescaling.columns is None else rescaling.columns
        if (error := float(np.percentile(errors[sizes >= np.median(sizes)], 95))) <= 2 * bound:
            return None
        source = self.moved.sources[pair]
        return Fault(
            "moved_scales",
            f"{source} does not undo the scales in its weight: channels of its input are {error:.0%} off",
        )

    def _fault(self, call: Call, pair: LayerPair) -> Fault | None:
        assert call.form.quantised is not None
        errors = call.form.quantised.errors
        size = max((rms(leaf) for leaf in call.tensors("output")), default=0.0) or 1.0
        held = (self._graph.at.get(leaf) for leaf in pair.target_call.tensors("parameters")) if pair.target_call else ()
        is_trained = any(value is not None and value.role == "state" for value in held)
        if not is_trained and pair.fidelity and pair.fidelity.fault:
            return pair.fidelity.fault
        if errors.clipped and (fault := self._clipped_input(call, errors.clipped / size)):
            return fault
        if errors.unexplained:
            message = f"its output is {errors.unexplained / size:.1e} off from its own weight applied to its input"
            return Fault("kernel", f"{message}, and no rounding of the input explains that")
        return self._lone_bias(pair) or self._lone(pair)

    def _clipped_input(self, call: Call, error: float) -> Fault | None:
        """It is no fault of the layer if an earlier one has made its input far larger than the other run's."""
        steps, given = call.form.quantised and call.form.quantised.inputs, self._input_of(call)
        high, low = (value or 0.0 for value in call.tensors(*INPUTS)[0].statistics[:2])
        if not steps or not steps.cuts(low, high):
            return None
        if given is not None and given.target and given.golden and given not in self.moved.values:
            peak = min(max(abs(end or 0.0) for end in leaf.statistics[:2]) for leaf in (given.target, given.golden))
            if given.error > self._precision.rounding and not steps.cuts(max(low, -peak) / 1.2, min(high, peak) / 1.2):
                return None
        return Fault("clipped_activations", clipping("input", steps, low, high, error))

    def _lone_bias(self, pair: LayerPair) -> Fault | None:
        if not (pair.other and pair.other_weight) or 0 in pair.moved_axes:
            return None
        ours, theirs = (
            [leaf for leaf in call.tensors("parameters") if leaf.size == pair.weight.shape[0] != pair.weight.size]
            for call in (pair.call, pair.other)
        )
        errors = pair.quantised.errors
        if bool(ours) == bool(theirs) or rms((ours or theirs)[0]) <= _BIAS_SHARE * math.hypot(
            errors.weight, errors.other
        ):
            return None
        return Fault("bias", "it adds a bias, and the other run's layer has none" if ours else "it lacks the bias")

    def _lone(self, pair: LayerPair) -> Fault | None:
        """The only quantised layer of a model that has others like it is more likely a slip than a choice."""
        if pair.other is None or pair.other_weight is None or pair.other.form.quantised:
            return None
        if any(other is not pair for other in self.layers.values()):
            return None
        alike = {
            call.module: call for call in pair.other_side.calls if call.op == pair.other.op and call.kind == "module"
        }
        siblings = [call for module, call in alike.items() if module != pair.other.module]
        shapes = [leaf.shape for call in siblings for leaf in call.tensors("parameters")]
        if len(siblings) < 2 and pair.other_weight.shape not in shapes:
            return None
        return Fault("lone", f"it alone is quantised, to {pair.scheme}: no other {pair.other.op} is")

    def _object(self, call: Call, pair: LayerPair, fault: Fault) -> None:
        ours = call if pair.in_target else self._partner(call, pair)
        message = fault.message if pair.in_target else f"in the golden run, which is the quantised one, {fault.message}"
        if ours is not None:
            self.objections.setdefault(ours, [QuantiserObjection(message, kind=fault.kind)])


def clipping(what: str, steps: Steps, low: float, high: float, error: float) -> str:
    return (
        f"its {what} is clipped: the grid of {steps.format} ends at {steps.low:.3g} and {steps.high:.3g}, and the"
        f" values reach from {low:.3g} to {high:.3g}, which moves its output by {error:.1e}"
    )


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
    high, low = (value or 0.0 for value in other.statistics[:2])
    return max(margin * steps.noise, steps.tolerated_clipping(low, high, rms(other)))
