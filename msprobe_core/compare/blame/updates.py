"""Blame the update: the optimizer's settings, the gradients that it receives, and how each weight then moves."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from statistics import median

from msprobe_core.compare.blame.deviations import Deviation, gathered, ratio_of, wrong_deviations
from msprobe_core.compare.blame.movements import Disturbance, movement
from msprobe_core.compare.blame.weights import ComparedWeight, Step, WeightKey
from msprobe_core.compare.predict import constants as c
from msprobe_core.compare.predict import update_constants as u
from msprobe_core.compare.verdict import Result

RecentErrors = Mapping[WeightKey, Sequence[float]]
"""The errors of each weight's movements in the steps just before."""
_Stepped = list[tuple[ComparedWeight, Step]]


def blame_step(
    weights: Collection[ComparedWeight], rounding: float, exact: bool
) -> tuple[list[Deviation], Result | None]:
    """The deviations at the earliest stage of the optimizer's step that has any, and the error of the whole update."""
    stepped, moves = _stepped(weights), updates_of(weights, {}, exact)
    earliest = (
        _other_settings(stepped, moves)
        or wrong_deviations(list(_received_gradients(stepped, rounding, exact)), rounding)
        or _without_state(moves)
        or _moved_by_other_code(stepped)
        or _other_decay(moves)
        or wrong_deviations(moves)
    )
    return earliest, _whole_update(moves)


def updates_of(weights: Collection[ComparedWeight], recent: RecentErrors, exact: bool) -> list[Deviation]:
    """How each weight that was updated has moved, right or wrong."""
    stepped = _stepped(weights)
    same_inputs = not any(step.error or weight.before.difference.error for weight, step in stepped)
    moves = []
    for weight, step in stepped:
        if weight.after is not None:
            noise = max(step.error, weight.before.comparable_error)
            disturbance = Disturbance(noise, recent.get(weight.key, ()), same_inputs, exact=exact)
            moves.append(movement(weight, "update", weight.before, weight.after, disturbance))
    return moves


def moves_between(
    earlier: Mapping[WeightKey, ComparedWeight],
    later: Mapping[WeightKey, ComparedWeight],
    steps_apart: int,
    recent: RecentErrors,
    exact: bool,
) -> list[Deviation]:
    """How each weight has moved from the end of one compared step to the beginning of the next, right or wrong."""
    is_next = steps_apart == 1
    same_inputs = is_next and not any(
        weight.before.difference.error or weight.gradient_error for weight in earlier.values()
    )
    moves = []
    for key, weight in earlier.items():
        if key in later:
            start, is_updated = weight.after or weight.before, is_next and weight.after is not None
            noise = max(weight.gradient_error, start.comparable_error) * steps_apart
            disturbance = Disturbance(noise, recent.get(key, ()), same_inputs and not is_updated, is_updated, exact)
            moves.append(movement(weight, "between", start, later[key].before, disturbance))
    return moves


def _stepped(weights: Collection[ComparedWeight]) -> _Stepped:
    return [(weight, weight.step) for weight in weights if weight.step is not None]


def _other_settings(stepped: _Stepped, moves: list[Deviation]) -> list[Deviation]:
    by_key = {move.weight.key: move._replace(stage="settings") for move in moves if move.is_measured}
    differing = [weight for weight, step in stepped if any(difference.decisive for difference in step.settings)]
    found = [by_key.get(weight.key) or Deviation(weight, "settings", 0.0, 0.0, 1.0) for weight in differing]
    found = [deviation._replace(spared=len(stepped) - len(differing)) for deviation in found]
    return [member for deviation in gathered(found, len(stepped)) for member in _members_set_otherwise(deviation)]


def _members_set_otherwise(deviation: Deviation) -> list[Deviation]:
    """A pool has the name of its first weight, which need not be the one whose settings differ, nor the only one."""
    if deviation.weights > 1 or not deviation.weight.set_otherwise:
        return [deviation]
    return [
        deviation._replace(weight=deviation.weight._replace(module=module, label=label, step=step))
        for (module, label), step in deviation.weight.set_otherwise
    ]


def _received_gradients(stepped: _Stepped, rounding: float, exact: bool) -> Iterator[Deviation]:
    """Each is held to the error that the backward pass gave it."""
    typical = median([weight.gradient_error for weight, _ in stepped if weight.gradient_error < math.inf] or [0.0])
    for weight, step in stepped:
        if step.is_observed and (weight.before.has_same_layout or not all(step.norms)):
            # Clipping divides by the norm of all gradients, and so hands each the error of the others.
            inherited = max(weight.gradient_error, typical)
            bound = 0.0 if exact and not inherited else c.GAIN * inherited + rounding
            found = Deviation(weight, "gradient", step.error, bound, ratio_of(*step.norms))
            if weight.is_matrix and found.is_stretched:
                found = found._replace(bound=min(bound, max(u.LARGEST_STRETCH, u.STRETCH_GAIN * inherited)))
            yield found


def _without_state(moves: list[Deviation]) -> list[Deviation]:
    """Whether one optimizer begins anew where the other goes on. For a single weight, zeros may be mere chance."""
    states = [(move, step.state) for move in moves if (step := move.weight.step) and step.state]
    kept = [(move, state) for move, state in states if any(state.norms)]
    lost = [move._replace(stage="state") for move, state in kept if not all(state.norms) and move.error]
    return gathered(lost) if len(lost) > len(kept) / 2 else []


def _moved_by_other_code(stepped: _Stepped) -> list[Deviation]:
    """The weights that only one run changes beside its optimizer. That is known exactly, whatever the drift."""
    found = []
    for weight, step in stepped:
        if weight.after is None or step.by_optimizer is None or all(step.other_code):
            continue
        start, end = step.by_optimizer
        before, after = start.since(weight.before), weight.after.since(end)
        lengths = [math.hypot(*map(sum, zip(*parts))) for parts in zip(before, after)]
        is_compensation = math.dist(*weight.after.since(weight.before)) < u.COMPENSATION * math.dist(*end.since(start))
        if max(lengths) > weight.after.resolution and not is_compensation:
            found.append(Deviation(weight, "outside", 1.0, 0.0, ratio_of(*lengths), max(lengths)))
    return gathered(found, len(stepped))


def _other_decay(moves: list[Deviation]) -> list[Deviation]:
    """Weight decay is a small part of an update, and shows in the norms, which are exact and which noise keeps."""
    matrices = [move for move in moves if move.weight.is_matrix and move.weight.before.has_same_layout]
    found = []
    for move in matrices:
        before, after = move.weight.before, move.weight.after
        assert after is not None
        growth = (after.norms[0] - before.norms[0]) - (after.norms[1] - before.norms[1])
        if abs(growth) > u.DECAY_SHARE * move.error * move.length + after.rounding > 0:
            found.append(move._replace(stage="decay", ratio=1 + growth / max(after.norms), bound=0.0))
    alike = max(([move for move in found if (move.ratio > 1) == grows] for grows in (True, False)), key=len)
    return gathered(alike) if len(alike) >= u.SEVERAL and len(alike) > len(matrices) / 2 else []


def _whole_update(moves: list[Deviation]) -> Result | None:
    """The error and the bound of all measured movements as one vector."""
    moves = [move for move in moves if move.is_measured]
    if not moves:
        return None
    total = math.hypot(*(move.length for move in moves)) or 1.0
    error = math.hypot(*(move.error * move.length for move in moves))
    bound = math.hypot(*(min(move.bound, u.LARGEST_ERROR) * move.length for move in moves))
    return Result(error / total, bound / total)
