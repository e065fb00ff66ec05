"""A fault has a direction, and noise has none. Norms and means are exact, so they show one far below the noise."""

import math
from functools import lru_cache

from msgspec import Struct
from msgspec.structs import replace

from msprobe_core.compare.graph.nodes import Departure, Observation
from msprobe_core.compare.pair.estimate import is_masked, unmasked_norm
from msprobe_core.compare.predict import constants as c
from msprobe_core.compare.predict.forward import Forecast
from msprobe_core.compare.predict.rounding import Computation, general_gain, rounding


class Direction(Struct, frozen=True, gc=False):
    """The parts of a value's error that all its elements share. Each is relative to the larger norm, as errors are."""

    factor: float = 0.0
    """How far the two norms are apart."""
    shift: float = 0.0
    """How far the two means are apart."""
    offset: float = 0.0
    """As much of `shift` as the factor does not explain."""
    chance: float = 1.0
    """The share of any noise that may seem to have a direction: much, if few elements hold the norm."""
    mean: float = 0.0
    """The golden value's mean over its root mean square."""
    extreme: float = 0.0
    """How far the two largest magnitudes are apart, relative to the larger."""


def direction_of(value: Observation, loss_scale: float) -> Direction:
    target, golden = value.target, value.golden
    if target is None or golden is None or not target.is_tensor or not (count := target.size):
        return Direction()
    scale = loss_scale if value.phase == "backward" and value.role != "recomputed" else 1.0
    has_mask = is_masked(golden) or is_masked(target)
    ours, theirs = (unmasked_norm(target), unmasked_norm(golden)) if has_mask else (target.norm, golden.norm)
    ours /= scale
    norm = max(ours, theirs)
    if not norm:
        return Direction()
    factor = abs(ours - theirs) / norm
    if has_mask:
        return Direction(factor)
    mean, golden_mean, size = target.mean / scale, golden.mean, norm / math.sqrt(count)
    shift = abs(mean - golden_mean) / size
    offset = min(shift, abs(mean - golden_mean * ours / theirs) / size) if theirs else shift
    peak, own_peak = golden.peak, target.peak / scale
    extreme = abs(peak - own_peak) / max(peak, own_peak) if peak and own_peak else 0.0  # assembled tensors have none
    return Direction(factor, shift, offset, peak / norm, abs(golden_mean) / size, extreme)


def bias_of(value: Observation, direction: Direction) -> float:
    """What it hands on of a direction. The whole error of a few numbers is shared by all that they are applied to."""
    if value.leaf.size < c.FEW_ELEMENTS:
        return value.error
    return min(value.error, max(direction.factor, direction.shift))


def offset_or_factor(value: Observation, direction: Direction, found: Forecast, how: Computation) -> Departure | None:
    """Hold both to those of the operands, and to the share that noise has by chance."""
    noise = min(value.error, found.prediction.error or 0.0)
    own = value.terms.rounding * found.prediction.magnification + value.terms.underflow
    # A weight's rounding errors are the same for each token, so only the features average them away.
    by_chance = c.CHANCE_GAIN / math.sqrt(_features(value))
    factor_bound = (c.FACTOR_SHARE + by_chance) * noise + direction.chance * value.allowed + own + value.error**2 / 2
    # Rounding to the nearest number moves a mean far less than it moves an element.
    offset_bound = own * (c.ROUNDED_MEAN * (1 + direction.mean) + c.CHANCE_GAIN / math.sqrt(value.leaf.size))
    offset_bound += _rounding_of_mean(how) + value.terms.underflow
    if not found.prediction.is_sum:
        offset_bound += (c.OFFSET_SHARE + by_chance) * noise
    for kind, size, bound in (("offset", direction.offset, offset_bound), ("factor", direction.factor, factor_bound)):
        if size > bound and size > (bound := bound + c.BIAS_GAIN * found.bias()):
            return Departure(kind, size, bound)
    return None


@lru_cache(maxsize=256)
def _rounding_of_mean(how: Computation) -> float:
    return rounding(replace(how, roundoff=min(how.roundoff, c.FLOAT32)))


@lru_cache(maxsize=256)
def _simple_gain(how: Computation) -> float:
    return general_gain(replace(how, is_simple=True))


def _features(value: Observation) -> int:
    """The length of the axis along which weights vary: the last one, or the channels of an image."""
    shape = value.leaf.tensor.shape
    op = value.call.op.lower()
    if len(shape) > 2 and ("conv" in op or "batch" in op):
        return min(shape[1], shape[-1]) if len(shape) == 3 else shape[1]
    return max(shape[1], shape[-1]) if len(shape) > 3 else math.prod(shape[-1:])


def other_norm(value: Observation, direction: Direction, how: Computation) -> Departure | None:
    """For code of which little is known. Noise turns a vector and keeps its length, also at a jump."""
    gain = _simple_gain(how)
    noise = gain * max(value.inherited, c.DRIFT_SHARE * value.drift) + value.terms.rounding + value.terms.underflow
    noise += direction.chance * value.terms.inherited  # the whole error of one large element shows in the norm
    jumps = min(value.error, value.terms.jump)
    bound = min(noise + jumps**2 + jumps * direction.chance, c.LARGEST_STRETCH + c.SIMPLE_GAIN * value.bias)
    return Departure("factor", direction.factor, bound) if direction.factor > bound else None


def stretched_sum(gradient: Observation, direction: Direction) -> Departure | None:
    """For a weight's gradient, whose bound is wide. Without a cancellation, noise keeps a matrix's length even so."""
    bound = c.LARGEST_STRETCH + c.SIMPLE_GAIN * gradient.inherited
    if direction.factor <= bound or len(gradient.leaf.shape) < 2 or gradient.leaf.size < c.FEW_ELEMENTS:
        return None
    return Departure("factor", direction.factor, bound)


def other_extreme(value: Observation, direction: Direction) -> Departure | None:
    """A few gross elements vanish in the norm of a large tensor, and not in its largest magnitude."""
    if direction.extreme <= c.GROSS_ERROR or value.follows_jump:
        return None
    bound = max(c.GROSS_ERROR, c.SIMPLE_GAIN * max(value.allowed, value.row_peak))
    return Departure("extreme", direction.extreme, bound) if direction.extreme > bound else None
