"""Hold a quantised weight to the one that it was made from, and name what a sound quantiser would not have done.

Rounding leaves an error of a step over √12, with no mean and no trend. A fault has a direction.
"""

import math
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from msprobe_core.numerics.dtypes import Array
from msprobe_core.numerics.row_sketch import RowSketch
from msprobe_core.quantisation.grids import STEP, UNKNOWN_GRID, Grid, Groups, rms_of

_SOUND = 1.25  # times the noise of rounding between the golden extremes
_SOUND_IN_SUMMARIES = 1.7  # times the grid's own noise, which is smaller where an observer has clipped the range
_CLIPPED = 2.0  # likewise, with the error of the weights that an observer has clipped
_CLIPPED_ROW = 0.6  # of its norm: the least that clipping leaves of a row
_COMPENSATED = 4.0  # the most that handing each rounding error on to later weights leaves, as GPTQ does
_WORST_GROUP = 2.7  # times the error that nine groups in ten stay under
_DEAD = 0.01  # of the usual noise. A quantiser has a smallest scale, so a group that is nearly zero has no less
_DIRECTED = 0.3  # the share of the squared error that a direction must explain beyond chance
_RELATED = 0.7  # a correlation
_BY_CHANCE = 6.0  # times the share of the squared error that one direction has in noise
_LEAST_GROWTH = 0.015  # of a squared norm: a scale may be rounded to bfloat16, or be known from a ramp
_SEARCHED = 64  # rows or columns whose golden places are looked for


class Fault(NamedTuple):
    kind: str
    message: str


class Fidelity(NamedTuple):
    """How a quantised weight follows the golden one."""

    error: float
    """The root mean square of their difference."""
    fault: Fault | None = None
    is_compensated: bool = False
    """Whether the error is larger than rounding's and has no direction. Only good outputs excuse that."""
    clipping: float = 0.0
    """The part of the error that lies in weights which an observer has clipped."""


class Rescaling(NamedTuple):
    """The golden weight with a factor for each row and column, as when scales are moved or a norm is folded in."""

    rows: Array | None
    columns: Array | None
    fidelity: Fidelity


def fidelity_of(weight: Array, golden: Array, grid: Grid) -> Fidelity:
    """Both are float32 matrices of one shape."""
    groups = Groups(grid, weight.shape)
    errors, noise = weight - golden, groups.noise(golden)
    noise = np.maximum(noise, _DEAD * rms_of(noise) + 1e-30)
    error = rms_of(errors)
    if not math.isfinite(error):
        return Fidelity(0.0, Fault("nonfinite", "its weight has NaN or Inf"))
    # An observer may clip a few weights, which the error as a whole must justify.
    inner = weight - golden.clip(*map(groups.expand, groups.ends(weight)))
    ratios = np.sqrt(groups.sum(inner * inner) / groups.sizes) / noise
    # Where errors are handed on, some weights of every group pass the nearest step, and a few groups take up much.
    passed = groups.sum((abs(inner) > 0.75 * STEP * groups.expand(noise)).astype(np.float32))
    hands_on = np.count_nonzero(passed) > passed.size / 10
    wrong = ratios > _WORST_GROUP * max(1.0, float(np.percentile(ratios, 90))) * (_COMPENSATED if hands_on else 1.0)
    ratio, is_clipped = max(rms_of(inner) / rms_of(noise), rms_of(ratios)), error > _CLIPPED * rms_of(noise)
    if ratio <= _SOUND + 2 / math.sqrt(weight.size) and not wrong.any():
        if is_clipped:
            ends = (f"from {own.min():.3g} to {own.max():.3g}" for own in (weight, golden))
            message = f"its weights are clipped: they reach {next(ends)}, and the golden ones {next(ends)}"
            return Fidelity(error, Fault("clipped_weights", message))
        grown = _grown(rms_of(weight), rms_of(golden), error, weight.size)
        cut = errors - inner
        clipping = rms_of(np.where(abs(cut) > STEP * groups.expand(noise), cut, 0.0))
        return Fidelity(error, _misplaced_scales(weight, golden, groups) or grown, clipping=clipping)
    is_local = wrong.any() and rms_of(ratios[~wrong]) <= _SOUND
    fault = _Comparison(weight, golden, groups, noise, wrong if is_local else np.ones_like(wrong)).fault()
    if fault is None and is_local:
        fault = Fault("error", f"{wrong.sum()} of its {wrong.size} groups of weights are far beyond their rounding")
    return Fidelity(error, fault) if fault else _undirected(error, ratio, grid)


def rescaling_of(weight: Array, golden: Array, grid: Grid, axes: Collection[int]) -> Rescaling | None:
    """None unless factors for the rows (axis 0) or the columns (1) explain more of the error than chance would."""
    products, squares, total = weight * golden, golden * golden, rms_of(weight) ** 2 * weight.size
    rows, columns = (np.ones(length, np.float32) for length in weight.shape)
    # Each fit has its squared error, and its factors.
    fits = [(rms_of(weight - golden) ** 2 * weight.size, rows, columns)]
    for first_axis in axes:
        factors = [rows, columns]
        for axis in (first_axis, 1 - first_axis) * 3 if len(axes) > 1 else (first_axis,):
            other = factors[1 - axis]
            along, power = (
                (products @ other, squares @ other**2) if axis == 0 else (other @ products, other**2 @ squares)
            )
            factors[axis] = np.divide(along, power, out=np.ones_like(along), where=power > 0)
            left = total - float(along.astype(np.float64) @ factors[axis])
            fits.append((max(left, 1e-6 * total), factors[0], factors[1]))

    def cost(fit: tuple[float, Array, Array]) -> float:
        free = sum(len(factors) for factors in fit[1:] if factors is not rows and factors is not columns)
        return fit[0] * (1 + _BY_CHANCE * free / weight.size)

    _, by_row, by_column = min(fits, key=cost)
    if by_row is rows and by_column is columns:
        return None
    rescaled = by_row[:, None] * golden * by_column
    if not rms_of(rescaled) > _RELATED * rms_of(weight):
        return None
    found = None if by_row is rows else by_row, None if by_column is columns else by_column
    return Rescaling(*found, fidelity_of(weight, rescaled, grid))


def fidelity_of_sketches(weight: RowSketch, golden: RowSketch, distance: float, grid: Grid) -> Fidelity:
    """From the norms and the sums of the rows, and the `distance` between the two weights."""
    size = weight.rows * weight.width
    error = distance / math.sqrt(size)
    ratio = error / (grid.noise or 1e-30)
    offsets, stretches = (weight.sums - golden.sums) / weight.width, weight.norms - golden.norms
    # A row's share of the noise goes with its size, unless all have one scale.
    noise = grid.noise * np.maximum(1.0, weight.norms / rms_of(weight.norms) if grid.group else 1.0)
    # Clipping shortens some rows. A wrong scale shortens most, or one by much, or else lengthens some.
    is_clipped = (stretches < 0) & (weight.norms > _CLIPPED_ROW * golden.norms)
    stretches = np.where(is_clipped, np.maximum(stretches, min(np.median(stretches), 0.0)), stretches)
    wrong = (abs(offsets) > 2.5 * noise) | (abs(stretches) > 3 * noise * math.sqrt(weight.width))
    in_offsets, in_norms = np.square(offsets).sum() * weight.width, np.square(stretches).sum()
    in_clipping = np.square(weight.norms - golden.norms).sum() - in_norms
    is_undirected = not wrong.any() and max(in_offsets, in_norms) <= size * grid.noise**2
    clips = in_clipping > max(4 * in_norms, _BY_CHANCE * weight.rows * grid.noise**2)
    if is_undirected and ratio <= (_CLIPPED * _SOUND if clips else _SOUND_IN_SUMMARIES):
        grown = _grown(weight.norm, golden.norm, max(distance, grid.noise * math.sqrt(size)), size)
        return Fidelity(error, grown, clipping=math.sqrt(in_clipping / size) if clips else 0.0)
    chance = max(_BY_CHANCE / weight.width, 2e-3) * distance**2
    if in_offsets > max(chance, in_norms):
        return Fidelity(error, _offset_fault(offsets / (STEP * noise), "rows"))
    if distance > (1 - _RELATED) * 2 * golden.norm and in_norms < 0.05 * distance**2:
        is_exact = in_norms < 0.01 * distance**2
        what = "are in another order" if is_exact else "are other values, or in another order"
        return Fidelity(error, Fault("order", f"its weights {what}: each row has about its golden norm"))
    if in_norms > min(max(chance, _BY_CHANCE * (distance**2 / 2 / golden.norm) ** 2), distance**2 / 2):
        is_live = golden.norms > 1e-3 * rms_of(golden.norms)
        factors = weight.norms[is_live] / golden.norms[is_live]
        return Fidelity(error, _scale_fault(factors, "rows"))
    return _undirected(error, ratio, grid)


def _grown(norm: float, golden: float, distance: float, size: int) -> Fault | None:
    """Noise adds its square to the squared norm, and clipping takes some away. So a factor above 1 shows early."""
    by_chance = _BY_CHANCE * 2 * distance * golden / math.sqrt(size)
    if not golden or norm**2 - golden**2 <= 3 * distance**2 + by_chance + _LEAST_GROWTH * golden**2:
        return None
    return _scale_fault(np.array([norm / golden]), "rows")


def _undirected(error: float, ratio: float, grid: Grid) -> Fidelity:
    if ratio <= _COMPENSATED:
        return Fidelity(error, is_compensated=grid.scope != UNKNOWN_GRID)
    return Fidelity(error, Fault("error", f"its weight is {ratio:.1f} times as far off as rounding to {grid} explains"))


def _offset_fault(offsets: Array, noun: str) -> Fault:
    """`offsets` are in steps."""
    usual = float(np.median(offsets))
    if rms_of(offsets - usual) > abs(usual) / 2:
        largest = abs(offsets).max()
        return Fault(
            "zero_point", f"its zero points are off: {noun} of its weight are shifted by up to {largest:.1f} steps"
        )
    way = "above" if usual > 0 else "below"
    shift = f"its weights lie {abs(usual):.1f} steps {way} the golden ones"
    if abs(usual) < 0.7:
        return Fault("zero_point", f"{shift}: it does not round to the nearest step, or its zero point is off")
    return Fault("zero_point", f"its zero point is off: {shift}")


def _scale_fault(factors: Array, noun: str) -> Fault:
    low, usual, high = np.percentile(factors, [2, 50, 98])
    if high - low < abs(usual - 1):
        return Fault(
            "scale", f"its weight is {usual:.3g} times the golden one, as when all its scales are off by a factor"
        )
    return Fault(
        "scale", f"its scales are wrong: {noun} of its weight are {low:.2g} to {high:.2g} times the golden ones"
    )


def _misplaced_scales(weight: Array, golden: Array, groups: Groups) -> Fault | None:
    """The groups have the golden sizes in another order, and all their values are stretched to fit.

    That shows below the noise, as where the groups are nearly of one size.
    """
    ours, theirs = groups.spreads(weight).ravel(), groups.spreads(golden).ravel()
    if not rms_of(np.sort(ours) - np.sort(theirs)) < rms_of(ours - theirs) / 4 > 1e-3 * rms_of(theirs):
        return None
    factors = (groups.sum(weight * golden) / np.maximum(groups.sum(golden * golden), 1e-30)).ravel()
    if (factors * theirs - theirs) @ (ours - theirs) < _RELATED * np.square(ours - theirs).sum():
        return None
    low, high = np.percentile(factors, [1, 99])
    message = f"they make its weights {low:.3g} to {high:.3g} times the golden ones"
    return Fault("misplaced_scales", f"its scales belong to other groups or channels: {message}")


class _Comparison:
    """Of the `chosen` groups of a weight that is farther off than rounding explains."""

    def __init__(self, weight: Array, golden: Array, groups: Groups, noise: Array, chosen: Array) -> None:
        self._weight, self._golden, self._groups, self._noise = weight, golden, groups, noise
        self._chosen = (
            chosen & (noise > noise.min()) if noise.min() < 2 * _DEAD * rms_of(noise) else chosen
        )  # no dead ones

    def fault(self) -> Fault | None:
        if not self._chosen.any():
            return None
        fault = self._truncated() or self._wrapped() or self._unrelated() or self._directed()
        if fault is None or self._chosen.mean() > 0.5:
            return fault
        return fault._replace(message=f"in {self._chosen.sum()} of {self._chosen.size} groups, {fault.message}")

    def _sum(self, matrix: Array) -> Array:
        return self._groups.sum(matrix)[self._chosen]

    def _truncated(self) -> Fault | None:
        """Hardly a weight has grown, and hardly one has lost more than a step."""
        losses = (self._golden - self._weight) * np.sign(self._golden) / (STEP * self._groups.expand(self._noise))
        if ((losses < -0.1) | (losses > 1.2)).mean() > 0.01 or np.median(losses) < 0.25:
            return None
        return Fault("rounding", "its weights are cut off towards zero, and not rounded to the nearest step")

    def _wrapped(self) -> Fault | None:
        """Each wrong element is off by half of its grid or by all of it, upwards or downwards."""
        low, high = self._groups.ends(self._golden)
        errors, noise = self._weight - self._golden, self._groups.expand(self._noise)
        wrong = abs(errors) > 2 * STEP * noise
        is_far = abs(errors) > 0.4 * self._groups.expand(high - low)
        is_turned = self._weight * self._golden <= 0
        if not wrong.any() or (is_far & is_turned)[wrong].mean() < 0.9:
            return None
        message = f"{wrong.sum():,} of its weights lie on the other side of the grid"
        return Fault("overflow", f"{message}: their codes overflow, or are read with the wrong sign")

    def _unrelated(self) -> Fault | None:
        weight, golden, groups = self._weight, self._golden, self._groups
        weight, golden = (own - groups.expand(groups.sum(own) / groups.sizes) for own in (weight, golden))
        lengths = np.sqrt(self._sum(weight * weight) * self._sum(golden * golden))
        correlation = float(np.median(self._sum(weight * golden) / np.maximum(lengths, 1e-30)))
        if abs(correlation) > _RELATED:
            return None
        for noun, ours, theirs in (("column", weight, golden), ("row", weight.T, golden.T)):
            if moved := _moved_line(ours, theirs):
                message = f"its {noun} {moved[0]} holds the golden {noun} {moved[1]}"
                return Fault("order", f"its weights are unpacked in another order: {message}")
        ours, theirs = (np.percentile(own, [5, 25, 75, 95]) for own in (self._weight, self._golden))
        if np.allclose(ours, theirs, rtol=0.25):
            return Fault("order", "its weights have the golden sizes, but they are in another order or other values")
        return Fault("error", f"its weight does not follow the golden one: their correlation is {correlation:.2f}")

    def _directed(self) -> Fault | None:
        errors, golden, noise = self._weight - self._golden, self._golden, self._noise[self._chosen]
        sizes = np.broadcast_to(self._groups.sizes, self._chosen.shape)[self._chosen]
        powers = np.maximum(self._sum(golden * golden), 1e-30)
        offsets, stretches = self._sum(errors) / sizes, self._sum(errors * golden) / powers
        total = (self._sum(errors * errors) / noise**2).sum()
        in_offsets, in_scales = (
            (part / noise**2).sum() / total for part in (offsets**2 * sizes, stretches**2 * powers)
        )
        if max(in_offsets, in_scales) < _DIRECTED + 1 / sizes.mean():
            return None
        if in_offsets > in_scales:
            return _offset_fault(offsets / (STEP * noise), "groups")
        return _misplaced_scales(self._weight, golden, self._groups) or _scale_fault(1 + stretches, "groups")


def _moved_line(weight: Array, golden: Array) -> tuple[int, int] | None:
    """The first column that holds another golden one, if most columns can be found."""
    ours, theirs = (
        own / np.maximum(np.linalg.norm(own, axis=0), 1e-30) for own in (weight[:512, :_SEARCHED], golden[:512])
    )
    correlations = ours.T @ theirs
    places = correlations.argmax(axis=1)
    moved = np.flatnonzero((places != np.arange(len(places))) & (correlations.max(axis=1) > _RELATED))
    if not len(moved) or np.median(correlations.max(axis=1)) < _RELATED:
        return None
    return int(moved[0]), int(places[moved[0]])
