"""How a weight moves in the two runs between two moments, and how much of a difference rounding explains."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from msprobe_core.compare.blame.deviations import Deviation, Stage, ratio_of
from msprobe_core.compare.blame.weights import ComparedWeight, Snapshot
from msprobe_core.compare.predict import update_constants as u


class Disturbance(NamedTuple):
    """What may make a healthy weight move differently in the two runs."""

    noise: float
    """The error of the gradients that moved it."""
    recent: Sequence[float] = ()
    """The errors of its movements in the steps just before. An optimizer's moments carry those on."""
    same_inputs: bool = False
    """Whether every weight and gradient of the two runs was equal."""
    expects_rest: bool = False
    """Whether no update is due, so that it stays as it is unless other code changes it."""
    exact: bool = False


def movement(
    weight: ComparedWeight, stage: Stage, start: Snapshot, end: Snapshot, disturbance: Disturbance
) -> Deviation:
    ours, theirs = end.since(start)
    lengths = math.hypot(*ours), math.hypot(*theirs)
    longest = max(lengths)
    move = Deviation(weight, stage, 0.0, math.inf, ratio_of(*lengths), longest)
    if end.difference.relation == "nonfinite" != start.difference.relation:
        return move._replace(error=1.0, bound=0.0, is_broken=True)
    if not longest or len(start.ours) != len(end.ours):
        return move
    apart = math.dist(ours, theirs) if start.has_same_layout else longest - min(lengths)
    return _bounded(move._replace(error=apart / longest), start, end.resolution / longest, disturbance)


def noise_bound(noise: float) -> float:
    """For a movement that gradients with this error have made."""
    return u.LEAST_BOUND + u.SIGN_GAIN * math.sqrt(noise)


def _bounded(move: Deviation, start: Snapshot, blur: float, disturbance: Disturbance) -> Deviation:
    """`blur` is the share of the movement that the rounding of the stored weight leaves open."""
    if disturbance.same_inputs and (start.has_same_layout or len(start.ours) == 1):
        return move._replace(bound=0.0 if disturbance.exact else u.SAME_GRADIENTS + blur)
    if len(start.ours) == 1:  # only the weight's norm is known
        return move
    if _is_one_sided(move, blur, disturbance):
        return move._replace(bound=blur)
    if blur > u.LARGEST_BLUR or not start.has_same_layout:
        return move
    usual = max(disturbance.recent, default=0.0)
    bound = noise_bound(disturbance.noise) + u.UPDATE_GROWTH * usual + blur
    if move.weight.is_matrix and move.is_stretched and disturbance.noise < u.TELLING and usual < u.LARGEST_STRETCH:
        return move._replace(bound=min(bound, u.LARGEST_STRETCH + blur))
    if move.weight.step is not None and not move.weight.step.is_adaptive:
        return move._replace(bound=bound)
    return _bounded_for_adam(move, bound, blur, len(disturbance.recent) >= u.ENOUGH_STEPS)


def _is_one_sided(move: Deviation, blur: float, disturbance: Disturbance) -> bool:
    """Whether one run moves the weight and the other does not."""
    shorter = min(move.ratio, ratio_of(1.0, move.ratio))
    if disturbance.expects_rest:
        return not shorter or shorter + blur < u.STANDSTILL
    return shorter + blur < u.STANDSTILL and disturbance.noise < u.TELLING


def _bounded_for_adam(move: Deviation, bound: float, blur: float, has_history: bool) -> Deviation:
    """Adam makes a full step of an element whose gradient is mere noise, as for the bias of an attention's keys.

    Earlier steps show how much of a weight is like that. Without them it may be a whole vector, or rows of a matrix.
    """
    if not (has_history or move.weight.is_matrix):
        return move
    is_odd = move.weight.is_matrix and move.error > bound
    if not move.is_stretched:
        bound += 2 / math.sqrt(math.prod(move.weight.shape))  # one element steps the other way
        bound = bound if has_history else max(bound, u.NOISY_ROWS + blur)
    return move._replace(bound=bound, is_odd=is_odd)
