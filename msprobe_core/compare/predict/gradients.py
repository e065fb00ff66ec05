"""Predict the error of a gradient. One that is far below its natural size is what a cancellation left."""

import math

from msgspec.structs import replace

from msprobe_core.compare.graph.nodes import Graph, Observation, Unrecorded
from msprobe_core.compare.pair.estimate import is_masked
from msprobe_core.compare.pair.run import Side
from msprobe_core.compare.predict.constants import SIZES_PREDICT
from msprobe_core.compare.predict.families import adding, factors
from msprobe_core.compare.predict.forward import (
    GENERAL,
    Forecast,
    are_measured,
    magnification_of,
    operand_of,
    operation_of,
    result_of,
)
from msprobe_core.compare.predict.operation import Operation, Prediction, excess, rms
from msprobe_core.dump.records import Call, Leaf
from msprobe_core.ops.traits import Trait

_STEEP = Trait.EXPONENTIAL | Trait.ATTENTION | Trait.PERIODIC | Trait.DISTANCES
_VANISHED = 1e-6  # a gradient that is this small beside its source, in both runs, is what rounding left of zero


def gradient_forecast(graph: Graph, gradient: Observation) -> Forecast:
    """Only the sum of what a value's users sent back is predicted. An op's own gradients keep the general gain."""
    assert gradient.target is not None and gradient.golden is not None
    norm = max(gradient.target.norm, gradient.golden.norm * graph.loss_scale)
    if gradient.role != "output" and (shares := _shares(gradient)) is not None:
        magnification = excess(SIZES_PREDICT * math.hypot(*(leaf.norm for leaf, _ in shares)), norm)
        is_whole = all(leaf.size == gradient.leaf.size and node.phase == "backward" for leaf, node in shares)
        if not (norm and is_whole and are_measured(gradient, gradient.upstream)):
            return Forecast(Prediction(None, magnification))
        result = result_of(gradient.leaf, norm / math.sqrt(gradient.leaf.size))
        operation = Operation("add", [operand_of(leaf, node, "") for leaf, node in shares], result)
        return Forecast(replace(adding(operation), magnification=magnification), adding, operation)
    if norm < _VANISHED * (given := _largest_in_unrecorded_code(gradient)):
        return Forecast(Prediction(None, excess(given, norm)))
    if gradient.scope is not gradient.call:
        return GENERAL
    return Forecast(
        Prediction(None, backward_magnification(graph.pairing.target, gradient.call, gradient.subject, norm))
    )


def _shares(gradient: Observation) -> list[tuple[Leaf, Observation]] | None:
    """The target's gradients that it is the sum of. None unless all were observed."""
    shares = [(node.target, node) for node in gradient.upstream if isinstance(node, Observation) and node.target]
    return shares if len(shares) == len(gradient.upstream) else None


def _largest_in_unrecorded_code(gradient: Observation) -> float:
    """The norm of the largest gradient that was at hand there."""
    largest = 0.0
    for code in gradient.upstream:
        if type(code) is Unrecorded:
            for node in code.upstream:
                if isinstance(node, Observation) and node.phase == "backward":
                    largest = max(largest, node.leaf.norm)
    return largest


def backward_magnification(side: Side, call: Call, subject: Leaf | None, norm: float) -> float:
    """For the gradient of `subject`, which has that `norm`."""
    outputs = call.tensors("output")
    output = outputs[0] if outputs else None
    if subject is None or output is None or len(subject.tensor.shape) < 2:  # a sum of incoming gradients, as a bias has
        gain = SIZES_PREDICT
    else:
        gain = _natural_gain(side, call, subject, output)
    magnification = excess(gain * incoming_norm(call), norm)
    if output is not None and side.traits(call) & _STEEP:
        return max(magnification, magnification_of(side, call, output, rms(output)))
    return magnification


def _natural_gain(side: Side, call: Call, subject: Leaf, output: Leaf) -> float:
    """The norm of the subject's gradient over that of the output's, if no terms cancel."""
    traits = side.traits(call)
    if traits & Trait.PRODUCTS and len((operation := operation_of(side, call, output, 0.0)).operands) > 1:
        first, second, terms = factors(operation)
        is_first = (first.shape, first.rms) == (subject.tensor.shape, rms(subject))
        return (second if is_first else first).rms * math.sqrt(terms)
    if traits & Trait.REARRANGING:
        return min(1.0, math.sqrt(subject.size / (output.size or 1)))
    if traits & Trait.ADDITIVE or not (given := rms(subject)):
        return 1.0
    # Exact for a call that is linear in `subject`. A curved one has a steeper secant at its extremes, and a tangent
    # that is steeper again by about as much.
    made = rms(output)
    usual, extreme = made / given, _peak(output, made) / _peak(subject, given)
    return extreme**2 / usual if extreme > usual > 0 else usual


def incoming_norm(call: Call) -> float:
    return max([0.0] + [leaf.norm for record in call.backward for leaf in record.leaves if leaf.section == "input"])


def _peak(leaf: Leaf, size: float) -> float:
    return size if is_masked(leaf) else max(size, leaf.peak)
