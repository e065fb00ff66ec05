"""How much more than usual an op magnifies relative error, judged from the sizes of what goes in and comes out."""

import math

from msprobe_core.compare.pair.estimate import is_masked
from msprobe_core.compare.pair.run import INPUTS, Side, value_of
from msprobe_core.dump.records import Call, Leaf
from msprobe_core.numerics.dtypes import is_float
from msprobe_core.ops.traits import Trait, traits_of

_CONDITIONED = Trait.ADDITIVE | Trait.REDUCING | Trait.PRODUCTS | Trait.NORMALISING
_STEEP = Trait.EXPONENTIAL | Trait.ATTENTION | Trait.PERIODIC | Trait.DISTANCES
_ORDINARY = 3.0  # sizes predict a result's norm to within about this factor, which the general gain already covers


def rms(leaf: Leaf) -> float:
    return leaf.norm / math.sqrt(leaf.size or 1)


def forward_magnification(side: Side, call: Call, result: Leaf) -> float:
    """At least 1. Errors are as large as the terms of a sum, even where the terms cancel and the sum is small."""
    op = side.op(call)
    if not traits_of(op) & (_CONDITIONED | _STEEP):
        return 1.0
    inputs = [leaf for leaf in call.tensors(*INPUTS, "parameters") if is_float(leaf.dtype)]
    if not inputs:
        return 1.0
    first = inputs[0]
    if result.section == "buffers_after":  # a running mean of values that are centred on zero
        return _ratio(0.1 * rms(first), rms(result))
    if Trait.ADDITIVE in traits_of(op):
        return _ratio(_ORDINARY * max(map(rms, inputs)), rms(result))
    if Trait.REDUCING in traits_of(op):
        terms = first.size / (result.size or 1)
        return _ratio(_ORDINARY * rms(first) * terms ** (0.5 if "sum" in op else -0.5), rms(result))
    if Trait.DISTANCES in traits_of(op):
        return _ratio(_ORDINARY * rms(first), math.sqrt(rms(result)) if op == "mseloss" else rms(result))
    if Trait.NORMALISING in traits_of(op):
        mean = first.statistics[2] or 0.0
        return _ratio(_ORDINARY * rms(first), math.sqrt(max(rms(first) ** 2 - mean**2, 0.0)))
    if Trait.EXPONENTIAL in traits_of(op) or Trait.PERIODIC in traits_of(op):
        return _ratio(_unmasked_rms(side, first), 1.0)
    if len(inputs) < 2:
        return 1.0
    if Trait.ATTENTION in traits_of(op):
        return _ratio(rms(first) * rms(inputs[1]), 1.0)
    a, b = inputs[-2:] if op in ("addmm", "baddbmm") else inputs[:2]
    terms = math.prod(b.shape[1:]) if "conv" in op and len(b.shape) > 2 else math.prod(a.shape[-1:])
    return _ratio(rms(a) * rms(b) * math.sqrt(terms), rms(result))


def _unmasked_rms(side: Side, leaf: Leaf) -> float:
    """The size of attention scores, looking behind the mask that was laid over them."""
    for _ in range(4):
        if leaf.nonfinite or not is_masked(leaf):
            return rms(leaf)
        producer = side.producers.get(value_of(leaf))
        earlier = [one for one in producer.call.tensors(*INPUTS) if is_float(one.dtype)] if producer else []
        if not earlier:
            break
        leaf = min(earlier, key=is_masked)
    return 1.0


def backward_magnification(side: Side, call: Call, subject: Leaf | None, incoming: float, norm: float) -> float:
    """At least 1. A gradient far below its natural size is what is left of a cancellation, as a key's bias is.

    `incoming` is the norm of the call's incoming gradient, and `norm` that of the gradient of `subject`.
    """
    output = next(iter(call.tensors("output")), None)
    if subject is None or len(subject.shape) < 2:
        natural = incoming * _ORDINARY  # a sum of incoming gradients, as a bias has
    elif output is None or not subject.norm or is_masked(output):
        natural = incoming
    else:
        natural = incoming * output.norm / subject.norm  # exact for an op that is linear in `subject`
    is_steep = output is not None and traits_of(side.op(call)) & _STEEP
    return max(_ratio(natural, norm), forward_magnification(side, call, output) if output and is_steep else 1.0)


def _ratio(natural: float, actual: float) -> float:
    return max(1.0, natural / _ORDINARY / actual) if actual else 1e12 if natural else 1.0
