"""Estimate the effect of all modules at once, from a few backward passes of the golden model.

A probe is a gradient for the outputs. What comes back to a module, times that module's own error, is the probe times
the error that the module gives the outputs. The first probe points along the target's whole error, and so measures the
part of each effect that lies there. The others have random signs, and the mean of their squares gives the rest.

That mean alone takes dozens of probes. But the rounding errors of different channels are nearly independent, and so are
those of different tokens. Their effects add in squares, which makes each of them a sample of its own.
"""

import math
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from msprobe_core.experiment.costs.outputs import GoldenOutput
from msprobe_core.experiment.costs.own_errors import OwnError, squared
from msprobe_core.experiment.results.leaves import Leaves
from msprobe_core.experiment.results.seeds import Arrays
from msprobe_core.numerics.dtypes import Array
from msprobe_core.record.isolation.arrays import arranged

# `python -m benchmarks.precision_plans` measures what these give and cost.
_FEWEST_PROBES, _MOST_PROBES = 2, 8  # of the random ones
_MODULES_PER_PROBE = 20
_FEW_ELEMENTS = 100_000  # in all own errors together: the passes of such a model cost next to nothing
_WHOLE_SHARE = 0.2  # the weight of the plain mean, beside the sums over channels and tokens
_SURPRISE = 7.0  # a chance of e⁻⁷, or one in a thousand


class Probes:
    """Gives the gradients for one backward pass after another, and sums what comes back."""

    def __init__(self, outputs: list[GoldenOutput], errors: list[OwnError], of_target: Leaves) -> None:
        """`of_target` has the outputs of the target as it is."""
        self._outputs, self._random = outputs, np.random.default_rng(0)
        self._size = sum(output.values.size for output in outputs)
        self._is_exact = self._size <= _MOST_PROBES  # each element then has a probe of its own
        self._scale = min(output.norm for output in outputs) * self._size**-0.25  # suits float16
        self._direction = None if self._is_exact else _direction(outputs, of_target)
        self._first_random = 0 if self._direction is None else 1
        self._wanted = max(len({error.module for error in errors}) // _MODULES_PER_PROBE, _FEWEST_PROBES)
        if sum(error.difference.size for error in errors) < _FEW_ELEMENTS:
            self._wanted = _MOST_PROBES
        self._channel_axes = {error.boundary.row: _channel_axis(error.difference) for error in errors}
        self.count = 0
        self._whole: dict[str, Array] = defaultdict(lambda: np.zeros(_MOST_PROBES + 1))
        """By module and probe: the product of gradient and error."""
        self._in_parts: dict[str, float] = defaultdict(float)
        """Over the random probes: the sum of the squares of that product's parts."""

    def __iter__(self) -> Iterator[Arrays]:
        ends = np.cumsum([output.values.size for output in self._outputs])
        while not self.are_enough():
            parts = np.split(self._next_probe(), ends[:-1])
            self.count += 1
            yield {
                output.pair.golden_path: output.counted(part) * np.float32(self._scale / output.norm)
                for output, part in zip(self._outputs, parts)
            }

    def _next_probe(self) -> Array:
        """Its elements are about 1."""
        if self._is_exact:
            return np.eye(self._size, dtype=np.float32)[self.count] * math.sqrt(self._size)
        if self._direction is not None and not self.count:
            return self._direction * math.sqrt(self._size)
        signs = (self._random.integers(2, size=self._size, dtype=np.int8) * 2 - 1).astype(np.float32)
        return signs if self._direction is None else signs - self._direction * (self._direction @ signs)

    def add(self, error: OwnError, gradient: Array) -> None:
        """The latest probe's gradient at the golden value of this boundary."""
        gradient = arranged(gradient, error.boundary.axes, error.difference.shape).astype(np.float32, copy=False)
        products, axis = np.atleast_1d(gradient * error.difference), self._channel_axes[error.boundary.row]
        by_token = products.sum(axis)
        self._whole[error.module][self.count - 1] += float(by_token.sum()) / self._scale
        if self.count > self._first_random:
            by_channel = products.sum(tuple(other for other in range(products.ndim) if other != axis))
            self._in_parts[error.module] += (squared(by_channel) + squared(by_token)) / 2 / self._scale**2

    def are_enough(self) -> bool:
        done = self.count - self._first_random
        if self._is_exact:
            return done == self._size
        return done == _MOST_PROBES or (done >= self._wanted and not any(map(self._is_coherent, self._whole)))

    def effects(self) -> dict[str, float]:
        """Of the modules that a finite gradient has reached."""
        found, first = {}, self._first_random
        for module, whole in self._whole.items():
            share = 1.0 if self._is_exact or self._is_coherent(module) else _WHOLE_SHARE
            rest = share * squared(whole[first:]) + (1 - share) * self._in_parts[module]
            found[module] = math.sqrt(squared(whole[:first]) / self._size + rest / (self.count - first))
        return {module: effect for module, effect in found.items() if math.isfinite(effect)}

    def _is_coherent(self, module: str) -> bool:
        """Whether the parts add up or cancel, as those of a common factor do. This is Chernoff's bound for χ²."""
        if not 0 < self._in_parts[module] < math.inf:
            return False
        ratio = squared(self._whole[module][self._first_random :]) / self._in_parts[module]
        return not ratio or (self.count - self._first_random) / 2 * (ratio - 1 - math.log(ratio)) > _SURPRISE


def _direction(outputs: list[GoldenOutput], of_target: Leaves) -> Array | None:
    """That of the target's error, with a norm of 1. None unless it is finite."""
    error = np.concatenate([output.relative_difference(of_target).ravel() for output in outputs])
    norm = math.sqrt(squared(error))
    return (error / norm).astype(np.float32, copy=False) if 0 < norm < math.inf else None


def _channel_axis(difference: Array) -> int:
    """The one along which the errors have least in common: a weight's error is the same for every token or pixel."""
    difference = np.atleast_1d(difference)
    return int(np.argmin([squared(difference.sum(axis)) / size for axis, size in enumerate(difference.shape)]))
