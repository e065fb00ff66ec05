"""How far training has moved the two runs' weights apart before a step, and how far that may be."""

import math
from statistics import median

from msprobe_core.compare.graph.nodes import Graph, Observation
from msprobe_core.compare.measure.patterns import stored_in
from msprobe_core.compare.predict import constants as c
from msprobe_core.compare.predict import update_constants as u
from msprobe_core.compare.predict.rounding import jump_bound


class WeightDrift:
    def __init__(self, graph: Graph, rounding: float) -> None:
        states = [value for value in graph.observations if value.role == "state"]
        errors = [value.error for value in states if len(value.leaf.shape) > 1 and value.error < u.OTHER_LAYOUT]
        self.typical, self.largest = median(errors or [0.0]), max(errors, default=0.0)
        """Among the matrices."""
        self.usual = jump_bound(rounding, 0, 0.0)
        """What a few updates explain, each as far off as jumps make it."""
        self._random = _with_noise_for_gradient(graph, rounding) if states else set()

    def is_random(self, value: Observation) -> bool:
        """Whether it is a weight whose gradient is mere noise, or that gradient."""
        return value in self._random

    def bound(self, value: Observation) -> float:
        """For one weight or buffer. Drift that all weights share is judged between the steps, not in one of them."""
        if not value.leaf.is_float:
            return 0.0
        if value in self._random or (self._random and value.leaf.label in ("running_mean", "moving_mean")):
            return u.LARGEST_ERROR  # a running mean follows the bias before it
        if _is_rounded(value):
            return 0.0
        if len(value.leaf.shape) < 2 and (value.leaf.statistics[1] or 0.0) < 0:
            # A bias begins at or near zero, so its error is that of its updates.
            return max(self.usual, min(u.SIGN_GAIN * math.sqrt(self.typical), u.OTHER_LAYOUT))
        return max(self.usual, min(u.PEER_GAIN * self.typical, u.LARGEST_DRIFT))


def _is_rounded(value: Observation) -> bool:
    """Whether the target's has been through a checkpoint in half precision."""
    target, golden = value.target, value.golden
    if not (target and golden and len(target.shape) > 1 and target.dtype == golden.dtype):
        return False
    return bool(stored_in(target, golden, value.error))


def _with_noise_for_gradient(graph: Graph, rounding: float) -> set[Observation]:
    """The vectors that change no result, such as a bias before a norm, and their gradients. They move at random."""
    gradients = [(value, graph.at.get(subject)) for value, subject in graph.weight_gradients.items() if value.target]
    floor = c.GAIN * rounding * math.hypot(*(value.leaf.norm for value, _ in gradients))
    return {
        node
        for value, weight in gradients
        if weight and len(weight.leaf.shape) < 2 and value.error > u.NOISE_ERROR and value.leaf.norm < floor
        for node in (weight, value)
    }
