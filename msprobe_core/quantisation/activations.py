"""The steps to which activations are rounded: from the values themselves, or from what a layer makes of a ramp."""

import math
from collections.abc import Callable

import numpy as np
from msgspec import Struct

from msprobe_core.numerics.dtypes import Array
from msprobe_core.quantisation.grids import STEP, Size, find_grid, may_be_on_grid, rms_of

_RAMP = 192  # points
_FAR = 64  # times the largest input: where a static grid has long ended
_LARGEST_HALF = 3e4  # float16 holds it
_CLIPPING_GAIN = 3.0
_MILD_CLIPPING = 0.03  # an input that calibration has not seen may always pass the ends a little


class Steps(Struct, frozen=True, gc=False):
    format: str
    noise: Size
    """The root mean square of the error of rounding to them."""
    low: float
    high: float
    """The ends of the grid."""
    is_static: bool = True
    """False if the ends follow the values."""

    @classmethod
    def of_integers(cls, scale: float, zero_point: int, lowest: int, highest: int) -> "Steps":
        """For the values `(code - zero_point) * scale`, with codes from `lowest` to `highest`."""
        low, high = (float((code - zero_point) * scale) for code in map(int, (lowest, highest)))
        return cls(f"int{(int(highest) - int(lowest)).bit_length()}", float(scale) / STEP, low, high)

    @classmethod
    def dynamic(cls, bits: int = 8) -> "Steps":
        """Integers between the smallest and the largest value of each input."""
        return cls(f"int{bits}", 1 / (2**bits - 1) / STEP, 0.0, 1.0, is_static=False)

    def __str__(self) -> str:
        return f"{'static' if self.is_static else 'dynamic'} {self.format}"

    def noise_between(self, low: float, high: float) -> float:
        """That of as many steps between other ends."""
        return self.noise * (high - low) / ((self.high - self.low) or 1.0)

    def cuts(self, low: float, high: float) -> bool:
        """Whether values between these ends lie beyond the grid."""
        return self.is_static and max(self.low - low, high - self.high) > 2 * STEP * self.noise

    def tolerated_clipping(self, low: float, high: float, rms: float) -> float:
        """An observer may clip to get finer steps. It has failed if that costs far more than the whole range would."""
        if not self.cuts(low, high):
            return 0.0
        return max(_CLIPPING_GAIN * self.noise_between(low, high), _MILD_CLIPPING * rms)


def steps_of(values: Array) -> Steps | None:
    """Of a tensor that was rounded and is held in floats."""
    matrix = values.reshape(-1, values.shape[-1] if values.ndim else 1)
    if not values.size or not may_be_on_grid(matrix) or (grid := find_grid(matrix.astype(np.float32))) is None:
        return None
    return Steps(grid.format, grid.noise, float(values.min()), float(values.max()))


def probe_steps(layer: Callable[[Array], Array], weight: Array, inputs: Array) -> tuple[Steps, float] | None:
    """The steps to which a linear layer rounds inputs like these, and its gain over `weight`.

    One input runs through a ramp while two others hold the extremes, so that a dynamic scale stays as it is.
    """
    low, high, width = min(float(inputs.min()), 0.0), max(float(inputs.max()), 0.0), inputs.shape[1]
    column = int((abs(inputs).max(axis=0) * np.einsum("ij,ij->j", weight, weight)).argmax())
    reader = weight[:, column] / (np.square(weight[:, column]).sum() or 1.0)

    def respond(values: Array) -> Array:
        rows = np.zeros((len(values) + 1, width), np.float32)
        rows[:, (column ^ 1) % width], rows[:, (column ^ 2) % width] = low, high
        rows[:, column] = np.r_[0.0, values]
        read = layer(rows) @ reader
        return read[1:].astype(np.float64) - read[0]

    far = min(_FAR * (high - low), _LARGEST_HALF / 2)
    ends = respond(np.array([-far, far, 2 * far]))
    is_static = bool(np.isfinite(ends).all() and ends[2] - ends[1] < 0.1 * ends[1])
    span, fractions = (low, high), np.random.default_rng(0).random(_RAMP)
    for _ in range(3 if is_static else 1):  # each ramp tells the gain better, and with it where the ends are
        ramp = span[0] + fractions * (span[1] - span[0])
        response = respond(ramp)
        margin = 1e-3 * (ends[1] - ends[0])
        inside = (response > ends[0] + margin) & (response < ends[1] - margin) | (not is_static)
        if not response[inside].any():
            span = (span[0] / 32, span[1] / 32) if not inside.any() else (span[0] * 32, span[1] * 32)
            continue
        gain = float(response[inside] @ ramp[inside] / (ramp[inside] @ ramp[inside]))
        span = (ends[0] / gain, ends[1] / gain) if is_static and gain > 0 else span
    if not response[inside].any() or not gain > 0:
        return None
    ramp, errors = ramp[inside], response[inside] / gain - ramp[inside]
    low, high = map(float, span)
    is_small = abs(ramp) < np.median(abs(ramp)) / 2
    noise = rms_of(errors)
    if is_small.any() and rms_of(errors[is_small]) < 0.4 * noise:  # the steps grow with the values
        return Steps("float8", rms_of(errors / ramp) * rms_of(inputs), low, high, is_static), gain
    bits = math.ceil(math.log2((high - low) / (STEP * noise or 1e-30)) - 0.2)
    # Values of one sign use half of a symmetric grid, and some kernels keep a bit free against overflow.
    return Steps(f"int{8 if bits == 7 else bits}", noise, low, high, is_static), gain
