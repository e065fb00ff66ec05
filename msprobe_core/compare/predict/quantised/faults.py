"""The faults of a quantised layer that need more than its weight to be seen: its input, its output, its neighbours."""

import math
from collections.abc import Iterable

import numpy as np

from msprobe_core.compare.graph.nodes import Observation
from msprobe_core.compare.pair.run import INPUTS
from msprobe_core.compare.predict.constants import GAIN
from msprobe_core.compare.predict.operation import rms
from msprobe_core.compare.predict.quantised.layers import LayerPair
from msprobe_core.compare.predict.quantised.moved_scales import MovedScales
from msprobe_core.dump.records import Call, Leaf
from msprobe_core.quantisation.activations import Steps
from msprobe_core.quantisation.faults import Fault

_LEAST_MISMATCH = 0.02  # between the factors in two layers, of which one is estimated through the noise
_DRIFTED = 1.2  # times its own extremes: an input of the other run that only just passes a grid is no evidence


def own_fault(pair: LayerPair, call: Call, moved: MovedScales, layers: Iterable[LayerPair]) -> Fault | None:
    """One that holds however near the layer's output is. The errors before the call must be known."""
    assert call.form.quantised is not None
    errors, size = call.form.quantised.errors, max(map(rms, call.tensors("output")), default=0.0) or 1.0
    if pair.fidelity and pair.fidelity.fault and not pair.is_trained:
        return pair.fidelity.fault
    if errors.clipped and (fault := _clipped_input(pair, call, moved, errors.clipped / size)):
        return fault
    if errors.unexplained:
        message = f"its output is {errors.unexplained / size:.1e} off from its own weight applied to its input"
        return Fault("kernel", f"{message}, and no rounding of the input explains that")
    return _mismatch(pair, call, moved) or _lone_bias(pair) or _lone_layer(pair, layers)


def output_fault(pair: LayerPair, call: Call, moved: MovedScales, value: Observation) -> Fault | None:
    """For an output beyond its bound. None leaves it to the search, whose rules know of settings and other code."""
    off = f"its output is off by {value.error:.1e}, where its grids and its input explain {value.allowed:.1e}"
    if fault := _clipped_input(pair, call, moved, value.error):
        return fault
    if pair.fidelity and pair.fidelity.is_compensated:
        ratio = pair.fidelity.error / pair.quantised.grid.noise
        return Fault("error", f"its weight has {ratio:.1f} times the error of rounding, and {off}")
    if 1 in pair.moved_axes:
        return Fault("error", f"with {moved.sources[pair]}, into which its scales were moved, {off}")
    if pair.moved_axes:
        return Fault("error", f"with the norm that is folded into it, {off}")
    return Fault("error", off) if pair.other is None else None


def clipping(what: str, steps: Steps, values: Leaf, error: float) -> Fault | None:
    low, high = ends_of(values)
    if not steps.cuts(low, high):
        return None
    grid = f"the grid of {steps.format} ends at {steps.low:.3g} and {steps.high:.3g}"
    effect = f"the values reach from {low:.3g} to {high:.3g}, which moves its output by {error:.1e}"
    return Fault("clipped_activations", f"its {what} is clipped: {grid}, and {effect}")


def ends_of(leaf: Leaf) -> tuple[float, float]:
    high, low = leaf.statistics[:2]
    return low or 0.0, high or 0.0


def _clipped_input(pair: LayerPair, call: Call, moved: MovedScales, error: float) -> Fault | None:
    """It is no fault of the layer if an earlier one has made its input far larger than the other run's."""
    steps, given = call.form.quantised and call.form.quantised.inputs, pair.input_of(call)
    if not steps:
        return None
    if given is not None and given.target and given.golden and given.error and given not in moved.values:
        lows, highs = zip(ends_of(given.target), ends_of(given.golden))
        if given.error > pair.relative_error() and not steps.cuts(max(lows) / _DRIFTED, min(highs) / _DRIFTED):
            return None
    return clipping("input", steps, call.tensors(*INPUTS)[0], error)


def _mismatch(pair: LayerPair, call: Call, moved: MovedScales) -> Fault | None:
    """The factors in a layer's columns, applied to its input, must give the other run's input."""
    if 1 not in pair.moved_axes:
        return None
    source, given = moved.sources[pair], pair.input_of(call)
    not_undone = f"{source} does not undo the scales in its weight"
    if source in moved.unscaled_biases:
        return Fault("moved_scales", f"{not_undone}: that layer's weight has taken them, and its bias has not")
    rescaling, inputs = pair.rescaling(frozenset(pair.moved_axes)), pair.inputs(call)
    if rescaling is None or rescaling.columns is None or inputs is None or given is None:
        return None
    ours, theirs = inputs
    unscaled = ours * rescaling.columns
    if rescaling.rows is not None:  # the rows may hold any share of a common factor
        unscaled = unscaled * (np.linalg.norm(theirs) / np.linalg.norm(unscaled))
    errors = np.linalg.norm(unscaled - theirs, axis=0) / np.maximum(np.linalg.norm(theirs, axis=0), 1e-30)
    # A column that is small beside the steps shows its factor badly.
    error = float(np.percentile(errors[rescaling.columns >= np.median(rescaling.columns)], 90))
    noise = pair.relative_error()
    bound = 2 * GAIN * given.carried + 6 * noise / math.sqrt(pair.weight.shape[0]) + 4 * noise**2 + _LEAST_MISMATCH
    return Fault("moved_scales", f"{not_undone}: channels of its input are {error:.0%} off") if error > bound else None


def _lone_bias(pair: LayerPair) -> Fault | None:
    if not (pair.other and pair.other_weight) or 0 in pair.moved_axes:
        return None
    ours, theirs = (
        [leaf for leaf in call.tensors("parameters") if leaf.size == pair.weight.shape[0] != pair.weight.size]
        for call in (pair.call, pair.other)
    )
    if bool(ours) == bool(theirs) or rms((ours or theirs)[0]) <= pair.bias_noise:
        return None
    return Fault("bias", "it adds a bias, and the other run's layer has none" if ours else "it lacks the bias")


def _lone_layer(pair: LayerPair, layers: Iterable[LayerPair]) -> Fault | None:
    """The only quantised layer of a model that has others like it is more likely a slip than a choice."""
    other = pair.other
    if other is None or pair.other_weight is None or other.form.quantised or any(own is not pair for own in layers):
        return None
    alike = (call for call in pair.other_side.calls if call.op == other.op and call.kind == "module")
    siblings = {call.module: call for call in alike if call.module != other.module}
    shapes = [leaf.shape for call in siblings.values() for leaf in call.tensors("parameters")]
    if len(siblings) < 2 and pair.other_weight.shape not in shapes:
        return None
    return Fault("lone", f"it alone is quantised, to {pair.scheme}: no other {other.op} is")
