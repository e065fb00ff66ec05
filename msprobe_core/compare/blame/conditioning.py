"""How much more than usual a call magnifies relative error, judged from the sizes of what goes in and comes out.

Errors are as large as the terms of a sum, even where the terms cancel and the sum is small. Each function gives 1 for
a well-conditioned call.
"""

import math

from msprobe_core.compare.blame.constants import SIZES_PREDICT
from msprobe_core.compare.graph.nodes import Graph, Observation
from msprobe_core.compare.pair.estimate import is_masked, unmasked_norm
from msprobe_core.compare.pair.run import INPUTS, Side
from msprobe_core.dump.records import Call, Leaf
from msprobe_core.ops.traits import Trait

_STEEP = Trait.EXPONENTIAL | Trait.ATTENTION | Trait.PERIODIC | Trait.DISTANCES
_CONDITIONED = _STEEP | Trait.ADDITIVE | Trait.REDUCING | Trait.PRODUCTS | Trait.NORMALISING | Trait.LOGARITHM


def rms(leaf: Leaf) -> float:
    return unmasked_norm(leaf) / math.sqrt(leaf.size or 1)


def excess(natural: float, actual: float) -> float:
    """How far a value falls short of its natural size, beyond what sizes can predict."""
    return max(1.0, natural / SIZES_PREDICT / actual) if actual else 1e12 if natural else 1.0


def magnification(graph: Graph, value: Observation) -> float:
    """From the larger of the two tensors, so that a wrong one of zeros is not taken for a cancellation."""
    side, target, golden = graph.pairing.target, value.target, value.golden
    if target is None or golden is None or value.difference.relation == "shape":
        return 1.0
    is_own = value.scope is value.call
    if value.phase != "backward" or value.role == "recomputed":
        return forward_magnification(side, value.call, target, max(rms(target), rms(golden))) if is_own else 1.0
    norm = max(target.norm, golden.norm * graph.loss_scale)
    shares = [up.target.norm for up in value.upstream if isinstance(up, Observation) and up.target]
    if value.role != "output" and len(shares) == len(value.upstream):  # the sum of what its users sent back
        return excess(SIZES_PREDICT * math.hypot(*shares), norm)
    return backward_magnification(side, value.call, value.subject, norm) if is_own else 1.0


def forward_magnification(side: Side, call: Call, result: Leaf, actual: float) -> float:
    """`actual` is the root mean square of the result."""
    traits = side.traits(call)
    operands = _operands(call) if traits & _CONDITIONED else []
    if not operands:
        return 1.0
    first = rms(operands[0])
    if result.section == "buffers_after":  # a running mean of values that are centred on zero
        return excess(0.1 * first, actual)
    if traits & Trait.ADDITIVE:
        return excess(SIZES_PREDICT * max(map(rms, operands)), actual)
    if traits & Trait.REDUCING:
        terms = operands[0].size / (result.size or 1) or 1.0
        return excess(SIZES_PREDICT * first * terms ** (0.5 if "sum" in side.op(call) else -0.5), actual)
    if traits & Trait.DISTANCES:
        return excess(SIZES_PREDICT * first, math.sqrt(actual) if side.op(call) == "mseloss" else actual)
    if traits & Trait.NORMALISING:
        return excess(SIZES_PREDICT * first, math.sqrt(max(first**2 - (operands[0].statistics[2] or 0.0) ** 2, 0.0)))
    if traits & Trait.LOGARITHM:
        return excess(SIZES_PREDICT, actual)
    if traits & (Trait.EXPONENTIAL | Trait.PERIODIC):
        return excess(first, 1.0)
    if len(operands) < 2:
        return 1.0
    if traits & Trait.ATTENTION:
        return excess(first * rms(operands[1]), 1.0)
    a, b, terms = _factors(side, call, operands)
    return excess(rms(a) * rms(b) * math.sqrt(terms), actual)


def backward_magnification(side: Side, call: Call, subject: Leaf | None, norm: float) -> float:
    """For the gradient of `subject`, of that `norm`. One far below its natural size is what a cancellation left."""
    traits, incoming = side.traits(call), incoming_norm(call)
    output, operands = next(iter(call.tensors("output")), None), _operands(call)
    if subject is None or output is None or len(subject.shape) < 2:  # a sum of incoming gradients, as a bias has
        natural = incoming * SIZES_PREDICT
    elif traits & Trait.PRODUCTS and len(operands) > 1:
        a, b, terms = _factors(side, call, operands)
        natural = incoming * rms(b if subject is a else a) * math.sqrt(terms)
    elif traits & (Trait.ADDITIVE | Trait.REARRANGING) or not rms(subject):
        natural = incoming * min(1.0, math.sqrt(subject.size / (output.size or 1))) ** bool(traits & Trait.REARRANGING)
    else:
        # Exact for a call that is linear in `subject`. A curved one has a steeper secant at its extremes, and a
        # tangent that is steeper again by about as much.
        usual, extreme = rms(output) / rms(subject), _peak(output) / _peak(subject)
        natural = incoming * (extreme**2 / usual if extreme > usual > 0 else usual)
    steepness = forward_magnification(side, call, output, rms(output)) if output and traits & _STEEP else 1.0
    return max(excess(natural, norm), steepness)


def incoming_norm(call: Call) -> float:
    return max((leaf.norm for record in call.backward for leaf in record.tensors("input")), default=0.0)


def _peak(leaf: Leaf) -> float:
    return max(rms(leaf), *(abs(one or 0.0) for one in leaf.statistics[:2])) if not is_masked(leaf) else rms(leaf)


def _operands(call: Call) -> list[Leaf]:
    return [leaf for leaf in call.tensors(*INPUTS, "parameters") if leaf.is_float]


def _factors(side: Side, call: Call, operands: list[Leaf]) -> tuple[Leaf, Leaf, int]:
    """The two factors of a product, and the number of terms in each of its sums."""
    op = side.op(call)
    a, b = operands[-2:] if op in ("addmm", "baddbmm") else operands[:2]
    return a, b, math.prod(b.shape[1:]) if "conv" in op and len(b.shape) > 2 else math.prod(a.shape[-1:])
