"""The errors of each weight's readings in a step, and which of them are jumps.

`python -m benchmarks.long_runs` holds the constants to healthy pairs and to planted faults.
"""

import math
from typing import NamedTuple

import numpy as np

from msprobe_core.compare.predict import constants as c
from msprobe_core.compare.traces.partners import PairedReadings, WeightPartners, distance
from msprobe_core.compare.traces.recent import RecentValues, share
from msprobe_core.dump.trace import FIRST_STATE, GRADIENT, READING, UPDATE, WEIGHT
from msprobe_core.numerics.dtypes import Array, roundoff

_ONE_JUMP = 8.0
"""How far the error of one weight must exceed its recent ones."""
_COMMON_JUMP = 4.0
"""The same for the median over the weights, which scatters less."""
_STRETCH_JUMP = 2.0
"""The same for the change of a gradient's norm, if that is unusual too. Unstable training turns an error into one."""
_LOSS_JUMP = 12.0
"""The same for the loss, a single number."""
_ROUNDINGS = 4.0
"""What is allowed after steps that agreed in every bit."""
_YOUNG = 4
"""In its first steps Adam turns small errors into larger ones, and there are too few steps to go by."""
_CROSSING = {"smooth": 0.0, "kinks": 0.1, "jumps": 0.3}
"""What one value that crosses a kink, or one token that is routed elsewhere, does to a small model's gradient."""


class StepErrors(NamedTuple):
    errors: Array
    """By paired weight and place. That of the weight is of what changed it since the last update."""
    recent: Array
    jumped: Array
    ratios: Array
    """The target's norms over the golden ones."""


class JumpFinder:
    def __init__(self, partners: WeightPartners, run_roundoff: float, continuity: str) -> None:
        self._roundoff, self._continuity = run_roundoff, continuity
        self._floor = max(_ROUNDINGS * run_roundoff, c.LIBRARY)
        self._sizes = np.array([max(math.prod(weight.shape), 1) for weight in partners.weights])
        self._is_matrix = np.array([len(weight.shape) > 1 for weight in partners.weights], bool)
        self._storage = np.array([roundoff(weight.dtype) for weight in partners.weights])
        self._errors, self._stretches, self._norms = partners.recent(), partners.recent(), partners.recent()
        self._medians = RecentValues(FIRST_STATE + len(partners.states))
        self._median_stretches, self._losses = RecentValues(), RecentValues()
        self._left = np.zeros((2, len(partners.names), READING))
        """Each run's weights as its last update left them."""
        self._is_known = np.zeros(len(partners.names), bool)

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
        floor = max(self._first_floor(self._losses) / c.GRADIENT_GAIN, self._floor / 2, usual / 2)
        if self._continuity == "jumps":
            floor = max(floor, _CROSSING["kinks"])
        bound = max(_LOSS_JUMP * float(self._losses.largest()), floor)
        self._losses.add(error)
        return error > bound

    def measure(self, paired: PairedReadings) -> StepErrors:
        target, golden, rows = paired.target, paired.golden, paired.rows
        norms = np.maximum(target[..., -1], golden[..., -1])
        scales = self._scales(norms, rows)
        apart = distance(target, golden)
        drift = share(apart[:, WEIGHT], scales[:, WEIGHT])
        apart[:, WEIGHT], is_moved = self._changes_between_steps(paired)
        errors = share(apart, scales)
        stretches = share(np.abs(target[..., -1] - golden[..., -1]), scales)
        is_live = norms > 0
        medians = np.array([_median(errors[is_live[:, place], place]) for place in range(errors.shape[1])])
        recent, recent_medians = self._errors.largest()[rows], self._medians.largest()
        floors = self._floors(rows, scales)

        own = np.maximum(recent, recent_medians)
        own[:, WEIGHT] = np.maximum(recent[:, WEIGHT], drift * is_moved)
        own[:, FIRST_STATE:] = np.maximum(own[:, FIRST_STATE:], own[:, GRADIENT, None])
        own[:, UPDATE] = np.maximum(own[:, UPDATE], self._update_error(errors, rows))
        jumped = errors > _ONE_JUMP * own + floors

        usual = recent_medians.copy()
        usual[FIRST_STATE:] = np.maximum(usual[FIRST_STATE:], usual[GRADIENT])
        given = medians[GRADIENT:].max()
        usual[UPDATE] = max(usual[UPDATE], math.sqrt(given) if self._errors.count < _YOUNG else given)
        is_common = (errors > _COMMON_JUMP * usual + floors).sum(axis=0) > is_live.sum(axis=0) / 2
        is_common[WEIGHT] = False
        jumped |= is_common & (errors > _COMMON_JUMP * usual + floors)
        is_stretched = self._is_stretched(stretches[:, GRADIENT], rows, floors[:, GRADIENT])
        jumped[:, GRADIENT] |= is_stretched & (stretches[:, GRADIENT] > _STRETCH_JUMP * own[:, GRADIENT])

        self._errors.add(errors, rows)
        self._stretches.add(stretches, rows)
        self._norms.add(norms, rows)
        self._medians.add(medians)
        return StepErrors(errors, recent, jumped, share(target[..., -1], golden[..., -1]))

    def _scales(self, norms: Array, rows: Array) -> Array:
        """What an error is a share of. A batch that is easy has a small gradient, and no small error."""
        scales = np.maximum(norms, self._norms.mean()[rows])
        # A gradient that is zero but for rounding, as that of a bias before a norm, is held to the others.
        roots = np.sqrt(self._sizes[rows])
        usual = _median(norms[:, GRADIENT] / roots)
        scales[:, GRADIENT] = np.maximum(scales[:, GRADIENT], 0.3 * usual * roots)
        return np.asarray(scales)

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
        floors[:, UPDATE] = c.SAME_GRADIENTS + share(rounded, scales[:, UPDATE])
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

    def _is_stretched(self, stretches: Array, rows: Array, floors: Array) -> Array:
        """Noise turns a gradient and nearly keeps its norm, so a wrong factor shows there far below the error."""
        own = np.maximum(self._stretches.largest()[rows, GRADIENT], self._median_stretches.largest())
        usual = _COMMON_JUMP * self._median_stretches.largest()
        self._median_stretches.add(_median(stretches))
        is_common = (stretches > usual + floors).mean() > 0.5
        return np.asarray(stretches > (usual if is_common else _ONE_JUMP * own) + floors)


def _median(values: Array) -> float:
    return float(np.partition(values, len(values) // 2)[len(values) // 2]) if len(values) else 0.0
