"""Blame the optimizer: compare how each weight moved from one compared step to the next."""

import math
import statistics
from typing import NamedTuple

from msprobe_core.compare.combine.diagnosis import Diagnosis
from msprobe_core.compare.pair.run import value_of
from msprobe_core.compare.verdict import Cause
from msprobe_core.numerics import fingerprint
from msprobe_core.numerics.dtypes import is_float, roundoff

_SAME_GRADIENTS = 1e-4  # of the update: room for another spelling of one optimizer
_MEANINGFUL = 0.1  # a gradient with more error than this is mostly noise, and so is the step that Adam makes of it
# Adam steps at random where a gradient is noise, as in a router's unused row. This is the error of a sixth of the rows.
_NOISY_ROWS = 0.6
_FACTOR = 1.25  # flipped signs turn an update but keep its length, so lengths agree far better than this


class Weight(NamedTuple):
    """What one step shows of one parameter or buffer. It is small, and crosses process boundaries."""

    module: str
    label: str
    record: str
    golden_record: str
    source: str
    size: int
    is_matrix: bool
    is_trained: bool
    """False for a buffer, which the forward pass changes."""
    error: float
    gradient_error: float
    """Infinite where the gradient is noise, or the buffer is changed by the forward pass."""
    resolution: float
    """The length of an update that storage and fingerprints would blur."""
    ours: list[float]
    theirs: list[float]
    """The projections; for the peer's dumps, the norm alone."""
    same_layout: bool
    broken: bool
    """Whether only one run's has NaN or Inf."""


def weights_of(diagnosis: Diagnosis) -> dict[tuple[str, str], Weight]:
    gradients: dict[object, float] = {}
    for seen in diagnosis.observations:
        if seen.subject is not None:
            gradients[value_of(seen.subject)] = seen.error
    unknown = 0.0 if not any(seen.error for seen in diagnosis.observations) else diagnosis.tolerance.base
    weights: dict[tuple[str, str], Weight] = {}
    for seen in diagnosis.observations:
        leaf, other = seen.target, seen.golden
        if seen.role not in ("weight", "state") or leaf is None or other is None or leaf.size != other.size:
            continue
        if not is_float(leaf.dtype) or seen.call.region:
            continue
        has_prints = bool(leaf.fingerprint and other.fingerprint)
        ours, theirs = (
            fingerprint.unpack(one.fingerprint or b"", one.norm) if has_prints else [one.norm] for one in (leaf, other)
        )
        running = leaf.section == "buffers" or leaf.label.startswith(("running_", "moving_"))
        storage = max(roundoff(leaf.dtype), roundoff(other.dtype), roundoff("float32"))
        weight = Weight(
            module=seen.call.module,
            label=leaf.label,
            record=seen.call.name,
            golden_record=other.call.name,
            source=seen.call.source,
            size=leaf.size,
            is_matrix=len(leaf.shape) > 1 and has_prints,
            is_trained=not running,
            error=seen.error,
            gradient_error=math.inf if running and unknown else gradients.get(value_of(leaf), unknown),
            resolution=(2 if storage > 1e-6 else 8) * storage * max(leaf.norm, other.norm),
            ours=ours,
            theirs=theirs,
            same_layout=has_prints and seen.error < 0.5 and seen.difference.relation == "",
            broken=seen.difference.relation == "nonfinite",
        )
        weights.setdefault((weight.module, weight.label), weight)
    return weights


class _Move(NamedTuple):
    weight: Weight
    error: float
    """Of the update itself."""
    ratio: float
    """The length of the target's update over that of the golden one."""
    wrong: bool
    odd: bool = False
    """Whether it has turned by an amount that counts only if most matrices have."""


def blame_updates(
    before: dict[tuple[str, str], Weight],
    after: dict[tuple[str, str], Weight],
    steps_apart: int,
    exact: bool,
    hints: list[str],
) -> list[Cause]:
    """Causes in the updates between two steps whose calls showed none."""
    undisturbed = not any(weight.error or weight.gradient_error for weight in before.values())
    moves = [
        move
        for key, weight in before.items()
        if key in after and (move := _move(weight, after[key], undisturbed and steps_apart == 1, steps_apart, exact))
    ]
    widespread = sum(move.odd for move in moves) > max(1, sum(move.weight.is_matrix for move in moves) / 2)
    wrong = [move for move in moves if move.wrong or (move.odd and widespread)]
    ratios = [move.ratio for move in moves if move.weight.is_matrix and move.weight.gradient_error < _MEANINGFUL]
    if len(ratios) > 2 and not 1 / _FACTOR < statistics.median(ratios) < _FACTOR:
        wrong = moves
    if widespread or len(wrong) > max(2, len(moves) / 2):
        ratio = statistics.median(move.ratio for move in wrong)
        example = f"{wrong[0].weight.module}.{wrong[0].weight.label}".lstrip(".")
        return [_cause(wrong[0], "", f"{len(wrong)} weights, such as {example},", ratio, hints)]
    firsts = {move.weight.module: move for move in reversed(wrong)}
    return [_cause(move, module, move.weight.label, move.ratio, hints) for module, move in reversed(firsts.items())]


def _move(old: Weight, new: Weight, undisturbed: bool, steps_apart: int, exact: bool) -> _Move | None:
    """None if the weight moved too little to tell anything."""
    if len(old.ours) != len(new.ours):
        return None
    ours, theirs = ([b - a for a, b in zip(*pair)] for pair in ((old.ours, new.ours), (old.theirs, new.theirs)))
    length, other_length = math.hypot(*ours), math.hypot(*theirs)
    longest = max(length, other_length)
    apart = math.dist(ours, theirs) if old.same_layout else abs(length - other_length)
    ratio = length / other_length if other_length else math.inf
    if new.broken and not old.broken:
        return _Move(new._replace(record=old.record, gradient_error=old.gradient_error), 1.0, 1.0, True)
    if undisturbed and new.error and (exact or apart > _SAME_GRADIENTS * longest + new.resolution):
        return _Move(old, apart / (longest or 1.0), ratio, True)
    if longest <= 3 * new.resolution or not (old.same_layout or len(ours) > 1):
        return None
    # Adam steps by the sign of a gradient, and an error e in it flips a share e of the signs: an error of about 2√e.
    allowed = 0.01 + 5 * math.sqrt(max(old.gradient_error, old.error) * steps_apart)
    error = (apart - new.resolution) / longest if old.is_matrix and old.same_layout else 0.0
    one_flip = 2 / math.sqrt(old.size)
    gross = error > max(allowed + one_flip, _NOISY_ROWS) or _is_stretched(ratio, apart / longest)
    stuck = min(length, other_length) + new.resolution < longest / 10 and old.gradient_error < _MEANINGFUL
    return _Move(old, apart / longest, ratio, (error > allowed and gross) or stuck, error > allowed)


def _is_stretched(ratio: float, error: float) -> bool:
    """Whether two updates differ mostly in length, which noise does not cause."""
    return abs(ratio - 1) > 0.8 * error * max(ratio, 1)


def _cause(move: _Move, module: str, what: str, ratio: float, hints: list[str]) -> Cause:
    if move.weight.broken:
        how = "to NaN or Inf in one run only"
    elif ratio < 0.01 or ratio > 100:
        how = "not at all here" if ratio < 1 else "only here"
    elif _is_stretched(ratio, move.error):
        how = f"{ratio:.3g} times as far as in the golden run"
    else:
        how = "in another direction than in the golden run"
    weight = move.weight
    message = f"this step moves {what} {how}: look at the layer's mode and momentum"
    if weight.is_trained:
        advice = "; ".join(hints) or "look at the optimizer, and at the zeroing, reduction and clipping of gradients"
        message = (
            f"the update after this step moves {what} {how}, and the recorded gradients do not explain it: {advice}"
        )
    return Cause(
        phase="optimizer",
        module=module,
        record=weight.record,
        golden_record=weight.golden_record,
        source=weight.source,
        input_error=min(weight.gradient_error, 2.0),
        output_error=move.error,
        method="fingerprints" if len(weight.ours) > 1 else "statistics",
        message=message,
    )
