"""The native kernel and the NumPy path against plain float64 arithmetic."""

import math

import numpy as np
import pytest
from hypothesis import given, settings

from msprobe_core.numerics import fingerprint
from msprobe_core.numerics.dtypes import numpy_dtype
from msprobe_core.numerics.summary import (
    NATIVE_KINDS,
    Detail,
    Summary,
    summarise,
    summarise_memory,
    summarise_with_numpy,
)
from tests.numerics.arrays import arrays

PATHS = pytest.mark.parametrize("path", [summarise, summarise_with_numpy])


def assert_matches_float64(summary, array):
    flat = array.astype(np.float64).ravel()
    finite = flat[np.isfinite(flat)]
    assert summary[4:7] == (np.isnan(flat).sum(), np.isposinf(flat).sum(), np.isneginf(flat).sum())
    if not finite.size:
        assert summary[:4] == (0, 0, 0, 0)
        return
    norm, width = np.linalg.norm(finite), fingerprint.row_width(flat.size)
    assert summary[:2] == (finite.max(), finite.min())
    assert summary[2:4] == pytest.approx((finite.mean(), norm), rel=1e-12, abs=1e-13 * norm)
    rows = np.pad(np.where(np.isfinite(flat), flat, 0), (0, -flat.size % width)).reshape(-1, width)
    projections = fingerprint.row_signs(0, len(rows)) @ rows @ fingerprint.column_signs(width).T
    assert fingerprint.unpack(summary.fingerprint, norm) == pytest.approx(projections.ravel() / 4, abs=2e-7 * norm)


def test_the_kernel_is_built():
    assert "bfloat16" in NATIVE_KINDS


@PATHS
@settings(max_examples=250)
@given(arrays())
def test_summary_matches_float64(path, array):
    assert_matches_float64(path(array), array)


@PATHS
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_sizes_at_the_edges_of_rows_blocks_and_chunks(path, dtype):
    values = np.random.default_rng(0).standard_normal(300_000).astype(numpy_dtype(dtype))
    for size in (*range(40), 255, 256, 2046, 2047, 4095, 4096, *range(251 * 32 - 1, 251 * 32 + 18), 300_000):
        assert_matches_float64(path(values[:size]), values[:size])


@given(arrays())
def test_strides_change_no_bit(array):
    assert summarise(array, Detail.ROWS) == summarise(array.copy(), Detail.ROWS)
    assert summarise(array, Detail.ROWS)[:9] == summarise(array)[:9]


@PATHS
def test_every_float16(path):
    for bits in np.arange(2**16, dtype=np.uint16).reshape(64, -1):
        assert_matches_float64(path(bits.view(np.float16)), bits.view(np.float16))


@PATHS
@pytest.mark.parametrize("scale", [1e-300, 1e300])
def test_float64_whose_squares_are_out_of_range(path, scale):
    assert path(np.array([3.0, -4.0]) * scale)[:4] == pytest.approx(
        [3 * scale, -4 * scale, -scale / 2, 5 * scale], rel=1e-14, abs=0
    )


@PATHS
def test_large_integers_are_exact(path):
    assert path(np.array([2**63 - 1, 1 - 2**63]))[:2] == (2**63 - 1, 1 - 2**63)


@PATHS
@settings(max_examples=60)
@given(arrays())
def test_fills_are_described_apart(path, array):
    values = array.astype(np.float64)
    is_fill = values <= -9000
    rest = np.where(is_fill, np.nan, values)
    masked = path(array).masked
    if not (is_fill.any() and np.isfinite(rest).any()):
        assert masked is None
        return
    others = Summary(*masked[2:6], *summarise(rest)[4:7], masked.fingerprint)
    assert_matches_float64(others, rest)
    assert (masked.fills, masked.where) == (is_fill.sum(), summarise(is_fill).fingerprint)


@PATHS
@pytest.mark.parametrize(
    ("values", "fills"),
    [
        ([-1e4, 3, -9984], 2),
        ([-3e38, -5e3, 2e4, -math.inf], 2),
        ([-1e300, 1e-3], 1),
        ([-1e4, -1e4], None),
        ([-1e4, 5e3], None),
        ([-1e6, -9500, -8500, 0], None),
        ([-1e6, -9500, -8500, 0, -math.inf], None),
        ([-100_000, 0], None),
    ],
)
def test_fills_are_floats_far_below_all_other_elements(path, values, fills):
    masked = path(np.array(values)).masked
    assert (masked and masked.fills) == fills


@given(arrays())
def test_small_tensors_are_kept_whole(array):
    is_small = array.size <= (16 if "float" in array.dtype.name else 16_384)
    assert summarise(array, Detail.VALUES).values == (array.tobytes() if is_small else None)
    if is_small and (kind := NATIVE_KINDS.get(array.dtype.name)) is not None:
        strides = tuple(stride // array.itemsize for stride in array.strides)
        assert summarise_memory(array.ctypes.data, kind, array.shape, strides, Detail.VALUES).values == array.tobytes()


def test_fingerprint_is_part_of_the_format():
    projections = np.array(fingerprint.unpack(summarise(np.arange(10.0)).fingerprint, math.sqrt(285))) * 4
    assert projections.round().tolist() == [17, -13, 9, -21, -17, 13, -9, 21, -17, 13, -9, 21, 17, -13, 9, -21]


def test_fingerprint_estimates_the_distance():
    generator = np.random.default_rng(0)
    for size in (50, 1000, 50_000):
        a = generator.standard_normal(size)
        for b in (a[::-1], a * 1.001, a + 1e-4 * generator.standard_normal(size)):
            first, second = summarise(a), summarise(b)
            estimate = fingerprint.distance(first.fingerprint, first.norm, second.fingerprint, second.norm)
            assert 0.4 < estimate / np.linalg.norm(a - b) < 2.5
