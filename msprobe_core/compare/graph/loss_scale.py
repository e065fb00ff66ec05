"""The factor by which loss scaling makes the target's gradients exceed the golden ones."""

import math
from statistics import median_low

from msprobe_core.compare.pair.pairing import Pairing
from msprobe_core.compare.pair.run import Side
from msprobe_core.dump.records import Leaf
from msprobe_core.numerics import fingerprint
from msprobe_core.numerics.loss_scale import guess_loss_scale, is_about, power_of_two, stated_loss_scale

_SAMPLED_CALLS = 200
_LEAST_FACTOR = 0.005  # by which a scale differs from another; 1000 and 1024 are five times as far apart
_LEFT_OVER = 0.2  # of a factor that counts as undone
_MOST = 0.75  # of the gradients; the others may be mere noise, as that of a bias before a norm is


def find_loss_scale(pairing: Pairing) -> float:
    """As the dumps state it, unless all gradients show another factor that is gone again in the update.

    With neither, as in mindstudio-probe's dumps, it is guessed if a run works in half precision.
    """
    stated = stated_loss_scale(*(side.dump.header.loss_scale for side in pairing.sides))
    pairs = _gradient_pairs(pairing)
    ratios = [leaf.norm / other.norm for leaf, other in pairs if leaf.size > 1]
    typical = median_low(ratios or [1.0])
    # The gradient of the loss is the scale itself, without the rounding of the backward pass.
    of_losses = [leaf.norm / other.norm for leaf, other in pairs if leaf.size == 1 and leaf.section == "input"]
    noise = _LEAST_FACTOR + 2 * max(side.precision.roundoff for side in pairing.sides)
    shown = next((ratio for ratio in of_losses if _apart(ratio, typical) < noise), power_of_two(typical) or typical)
    is_common = sum(is_about(ratio, shown) for ratio in ratios) >= _MOST * len(ratios)

    def is_new(factor: float) -> bool:
        return min(_apart(factor, 1.0), _apart(factor, stated or 1.0)) > noise

    if is_common and is_new(shown) and _is_undone(pairing, shown):
        return shown
    # Beside a fault the gradients have no common factor, and the updates differ.
    if removed := next((ratio for ratio in of_losses if is_new(ratio) and _is_removed(pairing, ratio)), None):
        return removed
    if stated is not None:
        return stated
    is_half = any("float16" in side.precision.compute for side in pairing.sides)
    return guess_loss_scale(typical) if is_half else 1.0


def carried_scale(target: Leaf, golden: Leaf, loss_scale: float, usual: float) -> float:
    """The power of the scale that a value outside the model carries: 1 for the scaled loss, 2 for a squared norm."""
    if not (target.is_float and 0 < target.norm < math.inf and 0 < golden.norm < math.inf):
        return usual
    ratio = target.norm / golden.norm
    nearest = min((loss_scale**power for power in (0, 1, -1, 2)), key=lambda scale: _apart(ratio, scale))
    return nearest if is_about(ratio, nearest) else usual


def clipped_norm(side: Side) -> float | None:
    """The largest single number that the clipping computes from the gradients is the norm of them all."""
    made = (
        leaf
        for call in side.calls
        if call.region == "clip_grad" and "norm" in side.op(call)
        for leaf in call.tensors("output")
    )
    return max((leaf.norm for leaf in made), default=None)


def _apart(ratio: float, other: float) -> float:
    return abs(math.log(ratio / other))


def _gradient_pairs(pairing: Pairing) -> list[tuple[Leaf, Leaf]]:
    differentiated = [call for call in pairing.target.calls if call.backward][-_SAMPLED_CALLS:]
    return [
        (leaf, other)
        for call in differentiated
        if call.backward[0] in pairing.partner
        for leaf, other in pairing.leaves(call.backward[0])
        if 0 < leaf.norm < math.inf and 0 < other.norm < math.inf
    ]


def _is_undone(pairing: Pairing, factor: float) -> bool:
    """At the first point that both runs show. Clipping makes any two lengths equal, so it comes first."""
    for measure in (clipped_norm, _received_norm, _distance_moved):
        ours, theirs = map(measure, pairing.sides)
        if ours and theirs:
            return is_about(ours, theirs) and _apart(ours, theirs) < _LEFT_OVER * _apart(factor, 1.0)
    return False


def _is_removed(pairing: Pairing, factor: float) -> bool:
    """Whether the target divides its weights' gradients by this much more than the golden run, before it uses them."""
    computed, other_computed = map(_computed_norm, pairing.sides)
    for measure in (clipped_norm, _received_norm):
        ours, theirs = map(measure, pairing.sides)
        if ours and theirs and computed and other_computed and computed + other_computed + ours + theirs < math.inf:
            return _apart(computed / ours, factor * other_computed / theirs) < _LEFT_OVER * min(
                _apart(factor, 1.0), 1.0
            )
    return False


def _computed_norm(side: Side) -> float:
    records = (call for call in side.dump.calls if call.kind == "parameters_grad")
    return math.hypot(*(leaf.norm for call in records for leaf in call.tensors("output")))


def _received_norm(side: Side) -> float:
    steps = (call for call in side.dump.calls if call.kind == "optimizer")
    return math.hypot(
        *(
            leaf.norm / float(call.settings.get("grad_scale") or 1.0)
            for call in steps
            for leaf in call.tensors("gradients")
        )
    )


def _distance_moved(side: Side) -> float:
    distances = []
    for call in side.dump.calls:
        if call.kind == "optimizer":
            after = {leaf.label: leaf for leaf in call.tensors("parameters_after")}
            for leaf in call.tensors("parameters"):
                moved = after.get(leaf.label, leaf)
                if leaf.fingerprint and moved.fingerprint:
                    distances.append(fingerprint.distance(leaf.fingerprint, leaf.norm, moved.fingerprint, moved.norm))
    return math.hypot(*distances)
