"""The errors of each weight's readings in a step, and which of them are jumps.

`python -m benchmarks.long_runs` holds the constants to healthy pairs and to planted faults.
"""

import math
from typing import NamedTuple

import numpy as np

from msprobe_core.compare.predict import constants as c
from msprobe_core.compare.predict.update_constants import SAME_GRADIENTS
from msprobe_core.compare.traces.partners import PairedReadings, WeightPartners, distance
from msprobe_core.compare.traces.recent import RecentValues, share
from msprobe_core.dump.trace import FIRST_STATE, GRADIENT, READING, UPDATE, WEIGHT
from msprobe_core.numerics.dtypes import Array, roundoff

_ONE_JUMP = 8.0
"""How far the error of one weight must exceed its recent ones."""
_COMMON_JUMP = 4.0
"""The same for the median over the weights, which scatters less."""
_STRETCH_JUMP = 2.0
"""The same for the change of a gradient's norm, if that has the direction of a fault."""
_LOSS_JUMP = 12.0
"""The same for the loss, a single number."""
_ROUNDINGS = 4.0
"""What is allowed after steps that agreed in every bit."""
_FAINT = 0.3
"""Of the usual size of a gradient's elements. A smaller gradient is allowed the error of one of this size."""
_YOUNG = 4
"""In its first steps Adam turns small errors into larger ones, and there are too few steps to go by."""
_CROSSING = {"smooth": 0.0, "nonsmooth": 0.1, "jumps": 0.3}
"""What one value that crosses a non-differentiable point, or one rerouted token, does to a small model's gradient."""
LASTING = 5
"""Steps. A crossing leaves only a small error behind, so a jump that stays for this long may be a fault."""


class TracedErrors(NamedTuple):
    errors: Array
    """By paired weight and place. That of the weight is of what changed it since the last update."""
    own_errors: Array
    """The same as shares of this step's norms, where `errors` are shares of the recent norms if those are larger."""
    recent: Array
    jumped: Array
    ratios: Array
    """The target's norms over the golden ones."""
    faintness: Array
    has_lasted: bool
    """Whether a jump that a crossing would explain has now stayed for `LASTING` steps."""


class JumpFinder:
    def __init__(self, partners: WeightPartners, run_roundoff: float, continuity: str) -> None:
        self._roundoff, self._continuity = run_roundoff, continuity
        self._floor = max(_ROUNDINGS * run_roundoff, c.LIBRARY)
        self._sizes = np.array([max(math.prod(weight.shape), 1) for weight in partners.weights])
        self._is_matrix = np.array([len(weight.shape) > 1 for weight in partners.weights], bool)
        self._storage = np.array([roundoff(weight.dtype) for weight in partners.weights])
        self._errors, self._norms = partners.recent(), partners.recent()
        self._medians = RecentValues(FIRST_STATE + len(partners.states))
        self._stretches, self._losses = RecentValues(len(partners.names)), RecentValues()
        self._left = np.zeros((2, len(partners.names), READING))
        """Each run's weights as its last update left them."""
        self._is_known = np.zeros(len(partners.names), bool)
        self._excused = np.zeros(len(partners.names))
        """The error of each gradient at a jump that was taken for a crossing, as long as it stays."""
        self._excused_steps = 0

    def note_golden_dtypes(self, rows: Array, dtypes: list[str]) -> None:
        self._storage[rows] = np.maximum(self._storage[rows], list(map(roundoff, dtypes)))

    @property
    def usual_error(self) -> float:
        """Of the gradients in the latest steps."""
        return float(self._medians.mean()[GRADIENT])

    def loss_jumps(self, target: float, golden: float) -> bool:
        """Ask before `measure`. Near its least, a loss is a small difference of large numbers."""
        error = abs(target - golden) / (max(abs(target), abs(golden)) or 1.0)
        usual = float(self._medians.largest()[GRADIENT])
        floor = max(self._first_floor(self._losses) / c.GRADIENT_GAIN, self._floor / 2, usual / _LOSS_JUMP)
        if self._continuity == "jumps":
            floor = max(floor, _CROSSING["nonsmooth"])
        bound = max(_LOSS_JUMP * float(self._losses.largest()), floor)
        self._losses.add(error)
        return error > bound

    def measure(self, paired: PairedReadings) -> TracedErrors:
        target, golden, rows = paired.target, paired.golden, paired.rows
        norms = np.maximum(target[..., -1], golden[..., -1])
        scales = np.maximum(norms, self._norms.mean()[rows])  # an easy batch has a small gradient, and no small error
        apart = distance(target, golden)
        drift = share(apart[:, WEIGHT], scales[:, WEIGHT])
        apart[:, WEIGHT], is_moved = self._changes_between_steps(paired)
        errors, is_live = share(apart, scales), norms > 0
        medians = np.array([_quantile(errors[is_live[:, place], place]) for place in range(errors.shape[1])])
        recent, usual = self._errors.largest()[rows], self._medians.largest()
        floors, faintness = self._floors(rows, scales), self._faintness(rows, scales)
        floors[:, GRADIENT] *= faintness

        own = np.maximum(recent, usual)
        own[:, WEIGHT] = np.maximum(recent[:, WEIGHT], np.where(is_moved, drift, 0.0))
        own[:, FIRST_STATE:] = np.maximum(own[:, FIRST_STATE:], own[:, GRADIENT, None])
        own[:, UPDATE] = np.maximum(own[:, UPDATE], self._update_error(errors, rows))
        jumped = errors > _ONE_JUMP * own + floors

        usual[FIRST_STATE:] = np.maximum(usual[FIRST_STATE:], usual[GRADIENT])
        given = medians[GRADIENT:].max()
        usual[UPDATE] = max(usual[UPDATE], math.sqrt(given) if self._errors.count < _YOUNG else given)
        is_unusual = errors > _COMMON_JUMP * usual + floors
        is_common = is_unusual.sum(axis=0) > is_live.sum(axis=0) / 2
        is_common[WEIGHT] = False
        jumped |= is_common & is_unusual

        stretches = share(target[:, GRADIENT, -1] - golden[:, GRADIENT, -1], scales[:, GRADIENT])
        is_large = np.abs(stretches) > _STRETCH_JUMP * own[:, GRADIENT] + floors[:, GRADIENT]
        jumped[:, GRADIENT] |= is_large & self._has_direction(stretches, errors[:, GRADIENT], rows)

        smooth_floor = max(self._floor, self._first_floor(self._medians)) * faintness
        self._follow_excused(
            errors[:, GRADIENT], errors[:, GRADIENT] > _ONE_JUMP * own[:, GRADIENT] + smooth_floor, rows
        )
        self._errors.add(errors, rows)
        self._norms.add(norms, rows)
        self._medians.add(medians)
        ratios, has_lasted = share(target[..., -1], golden[..., -1]), self._excused_steps == LASTING
        own_errors = share(apart, np.where(is_live, norms, scales))
        return TracedErrors(errors, own_errors, recent, jumped, ratios, faintness, has_lasted)

    def _follow_excused(self, errors: Array, is_jump: Array, rows: Array) -> None:
        was_excused = self._excused[rows] > 0
        if was_excused.any() and _quantile(errors[was_excused] / self._excused[rows][was_excused]) > 0.5:
            self._excused_steps += 1
        else:
            self._excused[rows], self._excused_steps = np.where(is_jump, errors, 0.0), 1

    def _faintness(self, rows: Array, scales: Array) -> Array:
        """How much smaller than the others each gradient is. That of a bias before a norm is nothing but rounding."""
        elements = scales[:, GRADIENT] / np.sqrt(self._sizes[rows])
        return np.asarray(np.fmax(_FAINT * _quantile(elements) / np.where(elements == 0, np.inf, elements), 1.0))

    def _changes_between_steps(self, paired: PairedReadings) -> tuple[Array, Array]:
        """How differently the weights were changed since their last update, and whether both runs changed them."""
        readings, rows = np.stack([paired.target[:, :GRADIENT], paired.golden[:, :GRADIENT]]), paired.rows
        changes = np.linalg.norm((moved := readings[:, :, WEIGHT] - self._left[:, rows])[..., :-1], axis=-1)
        is_moved = (changes > c.RESOLUTION * readings[:, :, WEIGHT, -1]).all(axis=0) & self._is_known[rows]
        self._left[:, rows] = readings[:, :, WEIGHT] + readings[:, :, UPDATE]
        return np.linalg.norm((moved[0] - moved[1])[:, :-1], axis=-1), is_moved

    def _floors(self, rows: Array, scales: Array) -> Array:
        """What is allowed whatever the steps before were."""
        floors = np.full(scales.shape, max(self._floor, _CROSSING[self._continuity], self._first_floor(self._medians)))
        storage = np.where(self._is_known[rows], self._storage[rows], self._roundoff)
        floors[:, WEIGHT] = c.OP_ROUNDINGS * storage + c.GAIN * c.RESOLUTION
        # An update is the difference of two weights, each of which was rounded.
        rounded = (c.STORAGE_ROUNDINGS * self._storage[rows] + c.RESOLUTION) * scales[:, WEIGHT]
        floors[:, UPDATE] = SAME_GRADIENTS + share(rounded, scales[:, UPDATE])
        self._is_known[rows] = True
        return floors

    def _first_floor(self, recent: RecentValues) -> float:
        """In the first steps a result must keep half of its digits, as in a dump."""
        is_young = recent.count == 0 or (recent.count < _YOUNG and self._medians.largest().any())
        return c.RESULT_GAIN * c.GRADIENT_GAIN * math.sqrt(self._roundoff) if is_young else 0.0

    def _update_error(self, errors: Array, rows: Array) -> Array:
        """Adam steps by the sign of a gradient that it has not met before, and at random where that is only noise."""
        given = errors[:, GRADIENT:].max(axis=1)
        may_be_noise = (given > 0) & ~self._is_matrix[rows] & (self._errors.count < _YOUNG)
        return np.where(may_be_noise, 1.0, np.sqrt(given))

    def _has_direction(self, stretches: Array, errors: Array, rows: Array) -> Array:
        """Noise nearly keeps a gradient's norm, and unstable training changes all norms, each by another factor."""
        common, sizes = _quantile(stretches), np.abs(stretches)
        is_one_factor = len(rows) > 3 and _quantile(np.abs(stretches - common), 0.75) < abs(common) / _ONE_JUMP
        is_unusual = sizes > _COMMON_JUMP * self._stretches.largest()[rows]
        self._stretches.add(sizes, rows)
        return np.asarray(is_unusual & (is_one_factor | (sizes > _COMMON_JUMP * _quantile(errors, 0.25))))


def _quantile(values: Array, share_below: float = 0.5) -> float:
    place = int(len(values) * share_below)
    return float(np.partition(values, place)[place]) if len(values) else 0.0
