"""Blame the update: the optimizer's settings, the gradients that it receives, and how each weight then moves."""

import math
from collections.abc import Collection, Mapping
from statistics import median
from typing import Literal, NamedTuple

from msprobe_core.compare.blame.weights import Snapshot, Weight
from msprobe_core.compare.predict import constants as c
from msprobe_core.compare.verdict import Result

Stage = Literal["settings", "gradient", "state", "update", "between"]
"""`between` is the time from one compared step to the next."""


class Deviation(NamedTuple):
    """How one weight's gradient or movement compares."""

    weight: Weight
    stage: Stage
    error: float
    bound: float
    ratio: float
    """The length of the target's over that of the golden one."""
    length: float = 0.0
    is_odd: bool = False
    """Whether it has turned by an amount that counts only if most matrices have."""
    is_broken: bool = False
    """Whether it has become NaN or Inf in one run only."""
    weights: int = 1
    """How many it stands for. With more than one, the fault is the training loop's and no layer's."""

    @property
    def is_stretched(self) -> bool:
        """Whether the two differ mostly in length, which noise does not cause."""
        return abs(self.ratio - 1) > 0.8 * self.error * max(self.ratio, 1)


def blame_step(weights: Collection[Weight], rounding: float, exact: bool) -> tuple[list[Deviation], Result | None]:
    """The deviations at the earliest stage of the optimizer's step that has any, and the error of the whole update."""
    stepped = [(one, one.step) for one in weights if one.step is not None]
    is_undisturbed = not any(step.error or one.before.difference.error for one, step in stepped)
    moves = [
        _move(one, "update", one.before, one.after, step.error, is_undisturbed, exact)
        for one, step in stepped
        if one.after
    ]
    by_weight = {move.weight[:2]: move for move in moves}
    settings = [
        by_weight.get(one[:2], Deviation(one, "settings", 0.0, 0.0, 1.0))._replace(stage="settings")
        for one, step in stepped
        if any(difference.decisive for difference in step.settings)
    ]
    typical = median([one.gradient_error for one, _ in stepped if one.gradient_error < math.inf] or [0.0])
    received = [
        Deviation(one, "gradient", step.error, bound, step.norms[0] / step.norms[1] if step.norms[1] else math.inf)
        for one, step in stepped
        if step.is_observed and (one.before.has_same_layout or not all(step.norms))
        # Clipping divides by the norm of all gradients, and so hands each the error of the others.
        for inherited in [max(one.gradient_error, typical)]
        for bound in [0.0 if exact and not inherited else c.GAIN * inherited + rounding]
    ]
    total = math.hypot(*(move.length for move in moves))
    result = None
    if moves:
        error = math.hypot(*(move.error * move.length for move in moves)) / (total or 1.0)
        result = Result(error, math.hypot(*(min(move.bound, 2.0) * move.length for move in moves)) / (total or 1.0))
    earliest = _gathered(settings, len(stepped)) or _wrong(received, rounding) or _without_state(moves)
    return earliest or _wrong(moves, rounding), result


def _without_state(moves: list[Deviation]) -> list[Deviation]:
    """Whether one optimizer begins anew where the other goes on. For a single weight, zeros may be mere chance."""
    states = [(move, step.state) for move in moves if (step := move.weight.step) and step.state]
    kept = [(move, state) for move, state in states if any(state.norms)]
    lost = [move._replace(stage="state") for move, state in kept if not all(state.norms) and move.error]
    return _gathered(lost, 0) if 2 * len(lost) > len(kept) else []


def blame_between(
    earlier: Mapping[tuple[str, str], Weight], later: Mapping[tuple[str, str], Weight], steps_apart: int, exact: bool
) -> list[Deviation]:
    """The deviations from the end of one compared step to the beginning of the next."""
    is_undisturbed = steps_apart == 1 and not any(
        one.before.difference.error or one.gradient_error for one in earlier.values()
    )
    moves = []
    for key in (key for key in earlier if key in later):
        one, end = earlier[key], later[key].before
        # A step that was recorded has been judged, and no further one should follow it.
        is_done = one.after is not None and steps_apart == 1
        noise = 0.0 if is_done else max(one.gradient_error, one.before.difference.error) * steps_apart
        moves.append(_move(one, "between", one.after or one.before, end, noise, is_undisturbed and not is_done, exact))
    return _wrong(moves, 0.0)


def _move(
    weight: Weight, stage: Stage, start: Snapshot, end: Snapshot, noise: float, is_undisturbed: bool, exact: bool
) -> Deviation:
    """`noise` is the error of the gradients that moved the weight."""
    ours, theirs = ([b - a for a, b in zip(*pair)] for pair in ((start.ours, end.ours), (start.theirs, end.theirs)))
    length, other_length = math.hypot(*ours), math.hypot(*theirs)
    longest = max(length, other_length)
    apart = math.dist(ours, theirs) if start.has_same_layout else abs(length - other_length)
    move = Deviation(
        weight, stage, apart / (longest or 1.0), math.inf, length / other_length if other_length else math.inf, longest
    )
    if end.difference.relation == "nonfinite" != start.difference.relation:
        return move._replace(error=1.0, bound=0.0, is_broken=True)
    if not longest or len(start.ours) != len(end.ours):
        return move._replace(error=0.0)
    blur = end.resolution / longest
    if is_undisturbed:
        return move._replace(bound=0.0 if exact else c.SAME_GRADIENTS + blur)
    if blur > 1 / c.UNDONE or len(ours) == 1:
        return move  # it moved too little to tell anything, or only its norm is known
    noise = max(noise, start.difference.error * (stage == "update"))
    if min(length, other_length) + end.resolution < longest / 10 and noise < c.LARGEST_OUTPUT_ERROR:
        return move._replace(bound=blur)  # one run moves it and the other does not
    bound = 0.01 + c.SIGN_GAIN * math.sqrt(noise) + blur
    is_matrix = len(weight.shape) > 1 and start.has_same_layout
    if weight.step is not None and not weight.step.is_adaptive and start.has_same_layout:
        return move._replace(bound=bound)
    if not is_matrix:
        return move
    one_flip = 2 / math.sqrt(math.prod(weight.shape))
    gross = bound if move.is_stretched else max(bound + one_flip, c.NOISY_ROWS + blur)
    return move._replace(bound=gross, is_odd=move.error > bound)


def _wrong(deviations: list[Deviation], rounding: float) -> list[Deviation]:
    """Those beyond their bound. What is too small to count in one matrix counts if most of them share it."""
    matrices = [one for one in deviations if len(one.weight.shape) > 1 and one.bound < math.inf]
    is_widespread = sum(one.is_odd for one in matrices) > max(1, len(matrices) / 2)
    telling = [
        one for one in matrices if one.weight.gradient_error < c.LARGEST_OUTPUT_ERROR and 0 < one.ratio < math.inf
    ]
    if len(telling) > 2:
        # Noise turns a vector and keeps its length, so lengths agree far better than directions do.
        noise = median(one.weight.gradient_error for one in telling)
        blur = rounding + noise if telling[0].stage == "gradient" else median(min(one.bound, 0.25) for one in telling)
        if abs(math.log(median(one.ratio for one in telling))) > blur:
            return _gathered(telling, 0)
    wrong = [one for one in deviations if one.error > one.bound or (one.is_odd and is_widespread)]
    return _gathered(wrong, 0 if is_widespread else len(deviations))


def _gathered(wrong: list[Deviation], total: int) -> list[Deviation]:
    """One for the training loop if most weights are wrong, else one for each module."""
    if len(wrong) > max(2, total / 2):
        return [
            wrong[0]._replace(
                ratio=median(one.ratio for one in wrong), error=median(one.error for one in wrong), weights=len(wrong)
            )
        ]
    return list({one.weight.module: one for one in reversed(wrong)}.values())[::-1]
