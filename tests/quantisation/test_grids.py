"""Grids are found from values alone, and faults are told from their noise. No framework is needed."""

import ml_dtypes
import numpy as np
import pytest

from msprobe_core.numerics.row_sketch import RowSketch
from msprobe_core.quantisation.faults import fidelity_of, fidelity_of_sketches
from msprobe_core.quantisation.grids import find_grid, may_be_on_grid

TABLE = np.sinh(np.linspace(-1.5, 1.5, 16)) / np.sinh(1.5)


def weights(seed):
    """Heavy tails, and rows and columns of different sizes."""
    random = np.random.default_rng(seed)
    sizes = random.lognormal(0, 0.4, (96, 1)) * random.lognormal(0, 0.3, 256)
    return (0.02 * sizes * random.standard_t(6, (96, 256))).astype(np.float32)


def quantised(weight, kind, group, axis=1, bug=lambda codes, scales: (codes, scales)):
    lines = weight if axis else weight.T
    groups = lines.reshape(-1, group or weight.size)
    peaks, low = abs(groups).max(1, keepdims=True), 0.0
    if kind == "table":
        codes, scales = TABLE[abs((groups / peaks)[..., None] - TABLE).argmin(-1)], peaks
    elif kind == "asymmetric":
        low, scales = groups.min(1, keepdims=True), np.ptp(groups, axis=1, keepdims=True) / 15
        codes = np.rint((groups - low) / scales)
    elif isinstance(kind, int):
        codes = np.rint(groups / (scales := peaks / (2 ** (kind - 1) - 1)))
    else:
        codes = (groups / (scales := peaks / float(ml_dtypes.finfo(kind).max))).astype(kind).astype(np.float32)
    codes, scales = bug(codes, scales)
    values = (codes * scales + low).reshape(lines.shape).astype(np.float32)
    return np.ascontiguousarray(values if axis else values.T)


def from_sketches(weight, golden, grid):
    ours, theirs = RowSketch.of(weight), RowSketch.of(golden)
    return fidelity_of_sketches(ours, theirs, ours.distance(theirs), grid)


@pytest.mark.parametrize(
    ("words", "scheme"),
    [
        ("int8 per tensor", (8, 0)),
        ("int8 per channel", (8, 256)),
        ("int8 per input channel", (8, 96, 0)),
        ("int4 in groups of 64", (4, 64)),
        ("int4 in groups of 32", ("asymmetric", 32, 0)),
        ("int3 in groups of 16", (3, 16)),
        ("a table of 4 bits in groups of 64", ("table", 64)),
        ("float8_e4m3 per channel", (ml_dtypes.float8_e4m3fn, 256)),
        ("float8_e5m2 per tensor", (ml_dtypes.float8_e5m2, 0)),
        ("float4_e2m1 in groups of 32", (ml_dtypes.float4_e2m1fn, 32)),
    ],
)
def test_a_grid_is_found_with_its_noise(words, scheme):
    for seed in range(2):
        golden = weights(seed)
        weight = quantised(golden, *scheme)
        grid = find_grid(weight)
        assert may_be_on_grid(weight) and str(grid) == words
        assert 0.7 < np.sqrt(np.mean((weight - golden) ** 2)) / grid.noise < 1.25
        for fidelity in (fidelity_of(weight, golden, grid), from_sketches(weight, golden, grid)):
            assert fidelity.fault is None and not fidelity.is_compensated


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_ordinary_weights_have_no_grid(dtype):
    for seed in range(3):
        assert find_grid(weights(seed).astype(dtype).astype(np.float32)) is None
    assert find_grid(np.zeros((64, 64), np.float32)) is None and find_grid(np.eye(64, dtype=np.float32)) is None


def in_one_group(codes, scales):
    return codes + (np.arange(len(codes)) == 5)[:, None], scales


@pytest.mark.parametrize(
    ("kind", "bug", "shows_in_sketches"),
    [
        ("zero_point", lambda codes, scales: (codes + 1, scales), True),
        ("zero_point", in_one_group, False),
        ("misplaced_scales", lambda codes, scales: (codes, np.roll(scales, 1)), False),
        ("scale", lambda codes, scales: (codes, scales * 1.05), True),
        ("order", lambda codes, scales: (codes.reshape(-1, 2)[:, ::-1].reshape(codes.shape), scales), True),
        ("overflow", lambda codes, scales: (np.where(codes == codes.max(), -codes - 1, codes), scales), False),
    ],
)
@pytest.mark.parametrize("scheme", [(4, 64), (8, 256)])
def test_a_fault_is_named(scheme, kind, bug, shows_in_sketches):
    golden = weights(0)
    weight = quantised(golden, *scheme, bug=bug)
    grid = find_grid(weight)
    assert fidelity_of(weight, golden, grid).fault.kind == kind
    assert not shows_in_sketches or from_sketches(weight, golden, grid).fault.kind == kind


def test_truncation_is_named():
    golden = weights(0)
    scales = abs(golden).max(1, keepdims=True) / 127
    weight = (golden / scales).astype(np.int8) * scales
    assert fidelity_of(weight, golden, find_grid(weight)).fault.kind == "rounding"


def test_misplaced_scales_show_below_the_noise():
    golden = np.random.default_rng(0).uniform(-1, 1, (64, 128)).astype(np.float32)
    weight = quantised(golden, 4, 64, bug=lambda codes, scales: (codes, np.roll(scales, 1)))
    assert fidelity_of(weight, golden, find_grid(weight)).fault.kind == "misplaced_scales"
