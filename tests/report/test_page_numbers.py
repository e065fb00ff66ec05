import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from msprobe_core.report.html.pictures import picture
from msprobe_core.report.html.run_data import rounded


@given(st.floats())
def test_rounding_keeps_the_digits_that_are_shown(value):
    (kept,) = rounded([value], 4)
    assert math.isnan(kept) if math.isnan(value) else kept == pytest.approx(value, rel=6e-4, abs=0)


@given(st.data(), array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=5))
def test_the_histogram_counts_each_finite_difference(data, shape):
    target, golden = (data.draw(arrays(np.float32, shape)) for _ in range(2))
    found = picture(target, golden)
    assert (found is None) == np.array_equal(target, golden, equal_nan=True)
    if found is not None:
        assert sum(found.counts) == np.sum(np.isfinite(target) & np.isfinite(golden))
        assert all(share == -1 or 0 <= share <= 1 for row in found.heat.cells for share, _ in row)
        assert all(target[tuple(one.index)] != golden[tuple(one.index)] for one in found.worst)


def test_the_heat_map_shows_where_the_difference_lies():
    golden = np.zeros((4, 80, 640), np.float16)
    target = golden.copy()
    target[3, 79, 0], target[0, 0, 639], target[2, 0, 320] = -2, 1, np.nan
    found = picture(target, golden)
    cells = np.array([[share for share, _ in row] for row in found.heat.cells])
    assert (found.largest, cells.shape) == (2, (32, 64))
    assert {tuple(at): cells[tuple(at)] for at in np.argwhere(cells)} == {(31, 0): 1, (0, 63): 0.5, (16, 32): -1}
    assert found.heat.cells[31][0][1] == "[3, 79, 0]: target −2, golden 0, difference −2"
    assert (found.heat.rows.labels[31], found.heat.columns.labels[63]) == ("3, 70", "630")
    assert [one.index for one in found.worst] == [[2, 0, 320], [3, 79, 0], [0, 0, 639]]


def test_a_sampled_tensor_keeps_its_own_indices():
    golden = np.zeros((3, 1500, 1024), np.int8)
    target = golden.copy()
    target[2, 1000, 7] = 1
    found = picture(target, golden)
    assert found.sampled and [one.index for one in found.worst] == [[2, 1000, 7]]


def test_two_fill_values_are_no_difference():
    found = picture(np.array([1.0, -1e9, 3.0]), np.array([1.0, -np.inf, 2.0]), masked=True)
    assert [one.index for one in found.worst] == [[2]] and not found.heat.has_broken


def test_a_loss_scale_is_no_difference_and_other_axes_give_no_picture():
    golden = np.arange(6.0).reshape(2, 3)
    assert picture(golden * 1024, golden, scale=1024) is None
    assert picture(golden.T, golden) is None
