"""A quantised layer in one run alone: its effective weight, and the error that its grids give its output."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from msprobe_core.numerics.dtypes import Array
from msprobe_core.quantisation.activations import Steps, probe_steps
from msprobe_core.quantisation.grids import Grid, Groups, Size, assumed_grid, find_grid, rms_of

Function = Callable[[Array], Array]

_PULSE = 256.0  # a power of two, large enough for the weights to outweigh the bias in a 16-bit output
_ROWS_AT_ONCE = 512
_CHECKED_ROWS = 128
_ROUNDINGS = 3.0  # of the output's dtype: the dequantised weight, the sum, and the bias
_SUMMATION = 1e-5
_MARGIN = 2.5  # on the noise of activations, which is known from one ramp


class LayerErrors(Struct, frozen=True, gc=False):
    """Root mean squares in the output of one call."""

    weight: Size
    """What rounding to the weight's grid gives."""
    other: Size = 0.0
    """What the rounding of its input and its arithmetic give, with any clipping that an observer may have chosen."""
    clipped: Size = 0.0
    """What the clipping of its input gives, if that is more."""
    unexplained: Size = 0.0
    """How far it is from the weight applied to the input, if no rounding explains that."""


class Affine(NamedTuple):
    weight: Array
    """In float32, with the outputs along its first axis; for an embedding, the table."""
    bias: Array | None = None


@dataclass
class QuantisedLayer:
    """It holds a few numbers for each input channel, and not the weight."""

    grid: Grid
    inputs: Steps | None
    rounding: float
    """The unit roundoff of its output."""
    gains: Array
    variances: Array
    """What a unit of power in each input channel gives an output: through the weight, and through its noise."""
    channel_axis: int

    @classmethod
    def of(cls, weight: Array, given: Array, rounding: float, bits: int = 0) -> "QuantisedLayer | None":
        """None unless the weight lies on a grid, or is known to be stored in so many `bits`."""
        matrix = weight.reshape(len(weight), -1)
        grid = find_grid(matrix, rounding) or (assumed_grid(matrix, bits, rounding) if bits else None)
        if grid is None:
            return None
        groups = Groups(grid, matrix.shape)
        variances = groups.expand(groups.noise(matrix) ** 2)
        if given.dtype.kind in "iu":
            return cls(grid, None, rounding, np.empty(0), variances.mean(axis=1), 0)
        axis = 1 - weight.ndim
        gains, variances = (_by_channel(own, weight.shape, given.shape[axis]) for own in (matrix**2, variances))
        return cls(grid, None, rounding, gains, variances, axis)

    def errors(self, given: Array, output_rms: float) -> LayerErrors:
        arithmetic = (_ROUNDINGS * self.rounding + _SUMMATION) * output_rms
        if given.dtype.kind in "iu":
            return LayerErrors(math.sqrt(self.variances.take(given, mode="clip").mean()), arithmetic)
        rows = np.moveaxis(given.astype(np.float32), self.channel_axis, -1).reshape(-1, len(self.gains))
        weight, steps = math.sqrt(np.square(rows).mean(axis=0) @ self.variances), self.inputs
        if steps is None:
            return LayerErrors(weight, arithmetic)
        low, high, gain = min(float(rows.min()), 0.0), max(float(rows.max()), 0.0), math.sqrt(self.gains.sum())
        noise = gain * (steps.noise if steps.is_static else steps.noise_between(low, high))
        clipped = 0.0
        if steps.cuts(low, high):
            clipped = math.sqrt(np.square(rows - rows.clip(steps.low, steps.high)).mean(axis=0) @ self.gains)
        if clipped > gain * steps.tolerated_clipping(low, high, output_rms / (gain or 1.0)):
            return LayerErrors(weight, math.hypot(noise, arithmetic), clipped)
        return LayerErrors(weight, math.hypot(noise, arithmetic, clipped))


def _by_channel(squares: Array, shape: tuple[int, ...], channels: int) -> Array:
    """For each input channel, the sum over the weights that read it, divided by the number of outputs."""
    blocks = channels // shape[1] if not channels % shape[1] and not shape[0] % (channels // shape[1]) else 0
    if not blocks:  # a transposed convolution
        return np.full(channels, squares.sum(dtype=np.float64) / shape[1] / channels)
    by_block = squares.reshape(blocks, shape[0] // blocks, shape[1], -1)
    return by_block.sum(axis=(1, 3)).astype(np.float64).ravel() / shape[0]


def shown_by_identity(layer: Function, width: int) -> Affine:
    """Any grid of activations holds the identity exactly, but for a factor, which `explain` finds."""
    bias = layer(np.zeros((1, width), np.float32))[0]
    weight = np.empty((len(bias), width), np.float32)
    for start in range(0, width, _ROWS_AT_ONCE):
        pulses = _PULSE * np.eye(min(_ROWS_AT_ONCE, width - start), width, start, np.float32)
        weight[:, start : start + _ROWS_AT_ONCE] = ((layer(pulses) - bias) / _PULSE).T
    return Affine(weight, bias)


class Explanation(NamedTuple):
    """How a linear layer or an embedding has computed its output."""

    affine: Affine
    inputs: Steps | None
    residual: float
    """The root mean square of what the weight and the bias leave of the output."""
    is_whole: bool
    """Whether rounding explains that."""


def explain(
    affine: Affine, given: Array, output: Array, rounding: float, outputs: Steps | None, layer: Function | None
) -> Explanation:
    """`outputs` are the steps of the output, if it has any. `layer` can be run on other inputs."""
    is_lookup = given.dtype.kind in "iu"
    rows = given.ravel() if is_lookup else given.reshape(-1, given.shape[-1]).astype(np.float32)
    chosen = np.linspace(0, len(rows) - 1, min(len(rows), _CHECKED_ROWS)).astype(int)
    some, actual = rows[chosen], output.reshape(len(rows), -1)[chosen].astype(np.float32)
    noise = math.hypot((_ROUNDINGS * rounding + _SUMMATION) * rms_of(actual), 2 * outputs.noise if outputs else 0.0)
    bias = 0.0 if affine.bias is None else affine.bias

    def residual(product: Array) -> float:
        predicted = product + bias
        if outputs is not None or actual.min() == 0:  # a fused ReLU, or the ends of the output's grid
            predicted = predicted.clip(outputs.low if outputs else 0.0, outputs.high if outputs else None)
        return rms_of(actual - predicted)

    left = residual(affine.weight.take(some, axis=0, mode="clip") if is_lookup else some @ affine.weight.T)
    probed = None if left <= noise or is_lookup or layer is None else probe_steps(layer, affine.weight, rows)
    if probed is None:
        return Explanation(affine, None, left, left <= noise)
    steps, gain = probed
    weight = affine.weight * np.float32(gain)
    left = residual((some.clip(steps.low, steps.high) if steps.is_static else some) @ weight.T)
    noise = math.hypot(noise, _MARGIN * steps.noise * rms_of(weight) * math.sqrt(weight.shape[1]))
    return Explanation(Affine(weight, affine.bias), steps, left, left <= noise)
