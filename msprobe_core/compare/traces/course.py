"""How two long runs move apart, reduced to a bounded size for their page."""

import math
from dataclasses import dataclass, field

import numpy as np

from msprobe_core.numerics.dtypes import Array

_MOST_COLUMNS, _MOST_POINTS = 256, 2000


@dataclass
class Course:
    first: int
    last: int
    names: list[str]
    curve_title: str = "Loss"
    error_title: str = "The error of each weight's gradient"
    points: dict[int, tuple[int, float, float]] = field(default_factory=dict)
    """A step with the target's value and the golden one: of neighbouring steps, that in which they differ most."""

    def __post_init__(self) -> None:
        steps = self.last - self.first + 1
        self.stride, self._point_stride = math.ceil(steps / _MOST_COLUMNS), math.ceil(steps / _MOST_POINTS)
        self.errors = np.full((len(self.names), math.ceil(steps / self.stride)), -1.0)
        """By name, the largest in each `stride` steps. It is -1 where nothing was compared, and Inf for NaN."""

    def add_errors(self, step: int, rows: Array, errors: Array) -> None:
        column = (step - self.first) // self.stride
        np.maximum.at(self.errors[:, column], rows, np.where(np.isnan(errors), np.inf, errors))

    def add_point(self, step: int, target: float, golden: float) -> None:
        place = (step - self.first) // self._point_stride
        known = self.points.get(place)
        if known is None or not abs(target - golden) <= abs(known[1] - known[2]):
            self.points[place] = step, target, golden
