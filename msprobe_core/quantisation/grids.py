"""Find the grid that a matrix's values lie on: its format, the elements that share a scale, and its noise."""

import math
from collections.abc import Callable, Iterator
from typing import Annotated, Literal, NamedTuple

import numpy as np
from msgspec import Meta, Struct, structs

from msprobe_core.numerics.dtypes import Array, numpy_dtype, roundoff

STEP = math.sqrt(12)
"""A step over the noise of rounding to it."""
UNKNOWN_GRID = "on an unknown grid"
Size = Annotated[float, Meta(ge=0)]
Spread = Literal["peak", "range", "magnitude"]

_MOST_LEVELS = 256
_TABLE_LEVELS = 16
_SMALLEST_GROUP = 8  # fewer values lie on some grid by chance
_SAMPLED_GROUPS = 24
_LONGEST_SAMPLE = 1024
_POOLED = 16384  # elements that stand for a whole tensor
_MOST_GROUPS = 0.8  # the share of the sampled groups that must lie on the grid
_COARSER = 1.3
_EQUAL = 1e-5  # of a group's largest magnitude: what float32 arithmetic leaves between two values of one code
_FLOATS = {1: "float4_e2m1", 2: "float8_e5m2", 3: "float8_e4m3"}  # by the bits of the mantissa


class Grid(Struct, frozen=True, gc=False):
    """Of a matrix with a row for each output."""

    format: str
    """Such as `int4`, `float8_e4m3` or `a table of 4 bits`."""
    group: Annotated[int, Meta(ge=0)]
    """How many elements share a scale; 0 for all."""
    axis: Literal[-1, 0, 1]
    """The axis along which a group runs; -1 for the flattened matrix."""
    spread: Spread
    """What a group's noise is proportional to: its largest magnitude, its range, or its root mean square."""
    share: Size
    """The noise over that spread."""
    floor: Size = 0.0
    """The noise of a float format's subnormal numbers."""
    noise: Size = 0.0
    """The root mean square of the noise in the whole matrix."""
    scope: str = ""
    """The groups in words."""

    def __str__(self) -> str:
        return f"{self.format} {self.scope}".strip()


class Groups:
    """Sums and extremes over a grid's groups. Where all elements share a scale, a group is a row."""

    def __init__(self, grid: Grid, shape: tuple[int, ...]) -> None:
        self._grid, self._shape = grid, shape
        length = grid.group if grid.axis < 0 else shape[grid.axis]
        self._starts = np.arange(0, length, grid.group or length)
        self.sizes = np.diff(self._starts, append=length)

    def sum(self, matrix: Array) -> Array:
        return self._reduce(np.add, matrix).astype(np.float64)

    def ends(self, matrix: Array) -> tuple[Array, Array]:
        """The smallest and the largest of the elements that share each group's scale."""
        low, high = self._reduce(np.minimum, matrix), self._reduce(np.maximum, matrix)
        if self._grid.group:
            return low, high
        return np.full_like(low, low.min()), np.full_like(high, high.max())

    def spreads(self, matrix: Array) -> Array:
        if self._grid.spread == "magnitude":
            return np.sqrt(self.sum(matrix * matrix) / self.sizes)
        return _spread(self._grid.spread, *self.ends(matrix)).astype(np.float64)

    def noise(self, matrix: Array) -> Array:
        """Of each group, if the matrix were rounded to the nearest points of such a grid between its extremes."""
        return np.maximum(self._grid.share * self.spreads(matrix), self._grid.floor)

    def expand(self, values: Array) -> Array:
        """A matrix in which each element has its group's value."""
        lines = np.repeat(values.astype(np.float32), self.sizes, axis=1)
        return lines.T if self._grid.axis == 0 else lines.reshape(self._shape)

    def _reduce(self, operation: np.ufunc, matrix: Array) -> Array:
        if self._grid.axis == 0:
            return operation.reduceat(matrix, self._starts, axis=0).T
        lines = matrix.reshape(-1, self._grid.group) if self._grid.axis < 0 else matrix
        return operation.reduceat(lines, self._starts, axis=1)


class _Fit(NamedTuple):
    format: str
    steps: Array
    """For each sampled group, the root mean square of the steps at its elements; NaN if it is not on the grid."""
    smallest_step: float = 0.0
    """Only of a float format."""


def may_be_on_grid(matrix: Array) -> bool:
    """A quick look at two lines: values on a grid repeat, and more often than those of a 16-bit float do."""
    for line in (matrix.flat[:256], matrix[(slice(256), *[0] * (matrix.ndim - 1))]):
        values = line.astype(np.float32)
        values.sort()
        repeated = np.count_nonzero(values[1:] == values[:-1]) / len(line)
        if repeated > 0 and repeated > 80 * roundoff(_narrow_dtype(values)) * len(line) / 256:
            return True
    return False


def find_grid(matrix: Array, rounding: float = 0.0) -> Grid | None:
    """`matrix` is in float32, and `rounding` is the unit roundoff of the arithmetic that gave it."""
    if matrix.size < 2 * _SMALLEST_GROUP or not np.isfinite(matrix).all():
        return None
    rounding = max(rounding, roundoff(_narrow_dtype(matrix.flat[:_LONGEST_SAMPLE])))
    samples: dict[tuple[int, int], Array] = {}
    # Several coarse groups together have as few values as one table, so tables come last.
    searches: tuple[tuple[Callable[[Array, float], _Fit], ...], ...] = ((_uniform, _floating), (_table,))
    for fitters in searches:
        for axis, group in _layouts(matrix.shape):
            if (axis, group) not in samples:
                samples[axis, group] = _sample(matrix, axis, group)
            sample = samples[axis, group]
            fits = [fit(sample, rounding) for fit in fitters] if len(sample) else []
            if fits := [fit for fit in fits if np.isfinite(fit.steps).mean() >= _MOST_GROUPS]:
                # Small integers have short mantissas too, and the values of a float4 are multiples of its smallest.
                is_coarser = np.nanmean(fits[-1].steps) > _COARSER * np.nanmean(fits[0].steps)
                return _grid(matrix, sample, fits[-1] if is_coarser else fits[0], axis, group)
    return None


def assumed_grid(matrix: Array, bits: int, rounding: float = 0.0) -> Grid:
    """For values that were stored in a 16-bit float, or in so many bits and then moved, as by a rotation."""
    if (narrow := _narrow_dtype(matrix.flat[:_POOLED])) and roundoff(narrow) > rounding > 0:
        return _with_noise(Grid(narrow, 0, 1, "magnitude", roundoff(narrow) / 2), matrix)
    share = 2 / (2**bits - 1) / STEP
    return _with_noise(Grid(f"{bits} bits", matrix.shape[1], 1, "peak", share, scope=UNKNOWN_GRID), matrix)


def _layouts(shape: tuple[int, ...]) -> Iterator[tuple[Literal[-1, 0, 1], int]]:
    """The largest groups first, since a part of a group lies on its grid too."""
    yield 1, 0
    found: list[tuple[int, Literal[-1, 0, 1]]] = []
    powers = [1 << bits for bits in range(3, 11)]
    axes: tuple[Literal[0, 1], ...] = (1, 0)
    for axis in axes:
        length = shape[axis]
        others = (size for size in range(24, 257, 8) if not length % size)
        found += [(size, axis) for size in {length, *powers, *others} if _SMALLEST_GROUP <= size <= length]
    found += [(size, -1) for size in powers if shape[1] % size and size % shape[1] and not math.prod(shape) % size]
    yield from ((axis, size) for size, axis in sorted(found, reverse=True))


def _sample(matrix: Array, axis: int, group: int) -> Array:
    """Some groups, each sorted. Those with under three values, such as pruned ones, show nothing."""
    random = np.random.default_rng(0)
    if not group:
        places = random.integers(matrix.size, size=_POOLED) if matrix.size > _POOLED else np.arange(matrix.size)
        groups = matrix[np.unravel_index(places, matrix.shape)][None]
    else:
        lines = matrix.reshape(-1, group) if axis < 0 else matrix if axis else matrix.T
        rows = random.integers(len(lines), size=(_SAMPLED_GROUPS, 1))
        starts = random.integers(lines.shape[1] // group, size=rows.shape) * group
        groups = lines[rows, starts + np.arange(0, group, math.ceil(group / _LONGEST_SAMPLE))]
    groups = np.sort(groups.astype(np.float64), axis=1)
    return groups[np.count_nonzero(_gaps(groups, _EQUAL), axis=1) >= 2]


def _gaps(groups: Array, tolerance: float) -> Array:
    """Between neighbouring values; 0 between those of one code."""
    gaps = np.diff(groups, axis=1)
    return np.where(gaps > tolerance * _peaks(groups), gaps, 0.0)


def _peaks(groups: Array) -> Array:
    return np.maximum(-groups[:, :1], groups[:, -1:])


def _smallest(values: Array) -> Array:
    """Of each row's positive values."""
    return np.where(values > 0, values, np.inf).min(axis=1, keepdims=True)


def _uniform(groups: Array, rounding: float) -> _Fit:
    steps = _common_steps(groups, rounding)
    if rounding > _EQUAL and np.isfinite(steps).mean() < _MOST_GROUPS:
        # A 16-bit float blurs the large values of a fine grid, and keeps the small ones.
        steps = _common_steps(np.sort(np.where(abs(groups) < _peaks(groups) / 12, groups, 0.0), axis=1), rounding)
    levels = np.ptp(groups, axis=1) / steps + 1
    steps[~(levels < _MOST_LEVELS * 1.05)] = np.nan
    usual = np.percentile(levels[np.isfinite(steps)], 75) if np.isfinite(steps).any() else 2
    return _Fit(_integers(float(usual)), steps)


def _integers(levels: float) -> str:
    return f"int{math.ceil(math.log2(levels / 1.05))}"


@np.errstate(all="ignore")
def _common_steps(groups: Array, rounding: float) -> Array:
    """For each group, the step of which all its gaps are multiples, by Euclid's algorithm; or NaN."""
    gaps, blur = _gaps(groups, max(_EQUAL, 3 * rounding)), 3 * rounding * _peaks(groups)
    trial = _smallest(gaps)
    for _ in range(5):
        step = gaps.sum(axis=1, keepdims=True) / np.rint(gaps / trial).sum(axis=1, keepdims=True)
        is_on_grid = (abs(gaps - np.rint(gaps / step) * step) <= 0.02 * step + blur).all(axis=1, keepdims=True)
        rests = abs(gaps - np.rint(gaps / trial) * trial)
        smaller = _smallest(np.where(rests > blur + _peaks(groups) / _MOST_LEVELS / 2, rests, 0.0))
        is_settled = is_on_grid | np.isinf(smaller)
        if is_settled.all():
            break
        trial = np.where(is_settled, trial, smaller)
    is_shown = is_on_grid & (blur < step / 4) & (np.count_nonzero(gaps, axis=1, keepdims=True) >= 2)
    return np.where(is_shown, step, np.nan)[:, 0]


def _floating(groups: Array, rounding: float) -> _Fit:
    """Whatever the scale, the largest magnitude has one of a few mantissas."""
    peaks, steps = _peaks(groups), np.full(len(groups), np.nan)
    some = abs(groups[:, :: math.ceil(groups.shape[1] / 64)]) / peaks
    distinct = np.median(np.count_nonzero(_gaps(groups, _EQUAL), axis=1))
    for bits, name in _FLOATS.items():
        if distinct < 4 * bits:  # so few values may have such mantissas by chance
            break
        tops = np.arange(1 << bits, 2 << bits)
        mantissas = np.frexp(some * tops[:, None, None])[0] * (2 << bits)
        fits = (abs(mantissas - np.rint(mantissas)) <= (2 << bits) * 2.5 * rounding + 2e-3).all(axis=2)
        if fits.any(axis=0).mean() >= _MOST_GROUPS:
            units = peaks / tops[fits.argmax(axis=0), None]
            mantissas, exponents = np.frexp(groups / units * (1 + 3 * rounding + _EQUAL))
            if np.median(abs(mantissas * (2 << bits) - np.rint(mantissas * (2 << bits))).max(axis=1)) < 0.4:
                smallest = _smallest(_gaps(groups, _EQUAL / 100))
                each = np.maximum(np.ldexp(units, exponents - bits - 1) * (mantissas != 0), smallest)
                steps = np.where(fits.any(axis=0), np.sqrt((each**2).mean(axis=1)), np.nan)
                return _Fit(name, steps, float(smallest.min()))
    return _Fit("", steps)


def _table(groups: Array, rounding: float) -> _Fit:
    """A few values at any distances, as NF4 has. Each element's step is the mean of the gaps beside it."""
    steps, most = np.full(len(groups), np.nan), 2
    for place, (group, gaps) in enumerate(zip(groups, _gaps(groups, _EQUAL))):
        firsts = np.flatnonzero(np.r_[1, gaps])
        if 2 < len(firsts) <= min(_TABLE_LEVELS, len(group) / 2):
            counts, most = np.diff(firsts, append=len(group)), max(most, len(firsts))
            steps[place] = math.sqrt(np.average(np.gradient(group[firsts]) ** 2, weights=counts))
    return _Fit(f"a table of {math.ceil(math.log2(most))} bits", steps)


def _grid(matrix: Array, sample: Array, fit: _Fit, axis: Literal[-1, 0, 1], group: int) -> Grid:
    sample, steps = sample[np.isfinite(fit.steps)], fit.steps[np.isfinite(fit.steps)]
    ends = (sample[:, 0], sample[:, -1]) if group else (matrix.min(), matrix.max())
    kinds: tuple[Spread, ...] = ("magnitude",) if fit.smallest_step else ("peak", "range")
    sizes = {kind: np.sqrt((sample**2).mean(axis=1)) if kind == "magnitude" else _spread(kind, *ends) for kind in kinds}
    spread = min(kinds, key=lambda kind: np.log(steps / sizes[kind]).std())
    share = float(np.median(steps / sizes[spread])) / STEP
    floor = 0.0 if group else fit.smallest_step / STEP
    scope = f"in groups of {group}"
    if not group or (axis >= 0 and group == matrix.shape[axis]):
        scope = "per tensor" if not group else "per channel" if axis else "per input channel"
    name = fit.format
    if not group and name.startswith("int"):  # the sample lacks the extremes
        levels = min(round(float(np.ptp(matrix) / steps[0])) + 1, _MOST_LEVELS)
        # A single outlier leaves half of the codes unused, so 7 bits must hold every level without any margin.
        name = "int8" if levels > _MOST_LEVELS // 2 else _integers(levels)
    return _with_noise(Grid(name, group, axis, spread, share, floor, scope=scope), matrix)


def _with_noise(grid: Grid, matrix: Array) -> Grid:
    return structs.replace(grid, noise=rms_of(Groups(grid, matrix.shape).noise(matrix)))


def _spread(kind: Spread, low: Array, high: Array) -> Array:
    return np.maximum(-low, high) if kind == "peak" else np.maximum(high, 0) - np.minimum(low, 0)


def _narrow_dtype(values: Array) -> str:
    """A 16-bit float that holds them all; else nothing."""
    with np.errstate(over="ignore"):
        return next(
            (name for name in ("bfloat16", "float16") if (values.astype(numpy_dtype(name)) == values).all()), ""
        )


def rms_of(values: Array) -> float:
    return math.sqrt(np.square(values).mean(dtype=np.float64))
