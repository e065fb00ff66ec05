"""How the gradients or the movements of a step's weights compare, and which of them are wrong."""

import math
from collections.abc import Sequence
from statistics import median
from typing import Literal, NamedTuple

from msprobe_core.compare.blame.weights import ComparedWeight
from msprobe_core.compare.predict import update_constants as u

Stage = Literal["settings", "gradient", "state", "update", "decay", "outside", "between"]
"""`outside` is code beside the optimizer's step. `between` is the time from one compared step to the next."""


class Deviation(NamedTuple):
    """How one weight's gradient or movement compares."""

    weight: ComparedWeight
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
    spared: int = 0
    """For a setting: how many weights have the right one."""

    @property
    def is_measured(self) -> bool:
        """False for a movement whose fingerprints are of other elements, unless one run plainly does not move."""
        return self.bound < math.inf or self.weight.before.has_same_layout or len(self.weight.before.ours) == 1

    @property
    def is_stretched(self) -> bool:
        """Whether the two differ mostly in length, which noise does not cause."""
        return abs(self.ratio - 1) > u.STRETCH_SHARE * self.error * max(self.ratio, 1)


def ratio_of(ours: float, theirs: float) -> float:
    return ours / theirs if theirs else math.inf


def wrong_deviations(deviations: Sequence[Deviation], rounding: float = 0.0) -> list[Deviation]:
    """Those beyond their bound. What is too small to count in one matrix counts if most of them share it."""
    matrices = [found for found in deviations if found.weight.is_matrix and found.bound < math.inf]
    telling = [found for found in matrices if found.weight.gradient_error < u.TELLING and 0 < found.ratio < math.inf]
    if len(telling) >= u.SEVERAL and _share_a_factor(telling, rounding):
        differing = {found.weight.key for found in telling if found.ratio != 1}
        differing |= {found.weight.key for found in deviations if found.error > found.bound}
        return [found._replace(weights=len(differing)) for found in gathered(telling)]
    if sum(found.is_odd for found in matrices) > max(1, len(matrices) / 2):
        return gathered([found for found in deviations if found.error > found.bound or found.is_odd])
    return gathered([found for found in deviations if found.error > found.bound], len(deviations))


def _share_a_factor(matrices: Sequence[Deviation], rounding: float) -> bool:
    """Noise turns a vector and keeps its length, so lengths agree far better than directions do."""
    if matrices[0].stage == "gradient":
        bound = rounding - math.log1p(-median(found.weight.gradient_error for found in matrices))
    else:
        bound = min(median(found.bound for found in matrices), u.COMMON_STRETCH)
    return abs(math.log(median(found.ratio for found in matrices))) > bound


def gathered(wrong: Sequence[Deviation], total: int = 0) -> list[Deviation]:
    """One for the training loop if several are wrong, and most of `total`. Else the first of each module."""
    if len(wrong) >= u.SEVERAL and len(wrong) > total / 2:
        ratio, error = median(found.ratio for found in wrong), median(found.error for found in wrong)
        return [wrong[0]._replace(ratio=ratio, error=error, weights=len(wrong))]
    by_module: dict[str, Deviation] = {}
    for found in wrong:
        by_module.setdefault(found.weight.module, found)
    return list(by_module.values())
