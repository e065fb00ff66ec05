"""The native kernel and the NumPy path against plain float64 arithmetic."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from msprobe_core.numerics import fingerprint
from msprobe_core.numerics.dtypes import numpy_dtype
from msprobe_core.numerics.summary import NATIVE_KINDS, summarise, summarise_with_numpy

DTYPES = "float16 bfloat16 float32 float64 float8_e5m2 int8 uint8 int16 int32 int64 uint32 bool".split()
PATHS = pytest.mark.parametrize("path", [summarise, summarise_with_numpy])


@st.composite
def arrays(draw):
    """Of any dtype, with permuted, stepped or broadcast axes, and sometimes with NaN and Inf."""
    dtype, generator = draw(st.sampled_from(DTYPES)), np.random.default_rng(draw(st.integers(0, 2**32)))
    shape = [draw(st.sampled_from([1, 2, 7, 31, 33, 64, 251, 300])) for _ in range(draw(st.integers(0, 2)))]
    shape = [draw(st.integers(1, 3))] * draw(st.booleans()) + shape
    values = np.array(generator.standard_normal(shape) * 30)
    if "float" in dtype:
        for special in draw(st.lists(st.sampled_from([math.nan, math.inf, -math.inf]), max_size=3)):
            values.flat[generator.integers(values.size)] = special
    else:
        values = np.array(values.astype(np.int64) % 2 if dtype == "bool" else values.astype(np.int64))
    array = values.astype(numpy_dtype(dtype)).transpose(draw(st.permutations(range(len(shape)))))
    array = array[(*(slice(None, None, draw(st.sampled_from([1, 1, 1, 2, -1]))) for _ in shape), ...)]
    return np.broadcast_to(array, (2, *array.shape)) if draw(st.booleans()) else array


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
    assert summarise(array) == summarise(array.copy())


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
