import json
import math
import zlib
from itertools import pairwise
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from msprobe_core.report.html import pictures
from msprobe_core.report.html.pictures import ArrayPair, ElementLimit
from msprobe_core.report.html.run_data import rounded
from msprobe_core.report.html.shell import pack


@given(st.floats())
def test_rounding_keeps_the_digits_that_are_shown(value):
    (kept,) = rounded([value], 4)
    assert math.isnan(kept) if math.isnan(value) else kept == pytest.approx(value, rel=6e-4, abs=0)


@pytest.mark.parametrize("size", [0, 1, 1 << 14, 40_000])
def test_long_and_late_columns_are_packed_whole(size):
    column = list(range(size))
    packed = pack({"list": column, "late": lambda: {"array": np.arange(size)}})
    assert json.loads(zlib.decompress(packed)) == {"list": column, "late": {"array": column}}


def picture(target, golden, **options):
    return ArrayPair(target, golden, **options).picture(ElementLimit(0.0, 0.0))


@given(st.data(), array_shapes(min_dims=0, max_dims=3, min_side=1, max_side=5), st.integers(1, 30))
def test_tiles_of_any_size_give_the_picture_of_the_whole(data, shape, tile):
    target, golden = (data.draw(arrays(np.float32, shape)).astype(float) for _ in range(2))
    with mock.patch.object(pictures, "_TILE", tile):
        found = ArrayPair(target, golden).picture(ElementLimit(0.0, 0.0), (2, 3))
    differs = (target != golden) & ~(np.isnan(target) & np.isnan(golden))
    assert (found is not None) == differs.any()
    if found is not None:
        with np.errstate(invalid="ignore"):
            sizes = np.where(differs, np.nan_to_num(abs(target - golden), nan=np.inf, posinf=np.inf), 0).ravel()
        assert sum(found.counts) == np.sum(np.isfinite(target) & np.isfinite(golden))
        assert found.worst.at == np.argsort(-sizes, kind="stable")[: differs.sum()].tolist()
        matrix, rows, columns = sizes.reshape(-1, found.blocks.columns[-1]), found.blocks.rows, found.blocks.columns
        worst = [matrix[slice(*band), slice(*span)].max() for band in pairwise(rows) for span in pairwise(columns)]
        assert sizes[found.blocks.at].tolist() == worst


def test_rounding_is_not_counted_as_wrong():
    golden = np.random.default_rng(0).standard_normal((300, 640))
    golden[5, 5] = 1e6
    target = golden * (1 + 1e-4)
    target[299, 0] += 2
    pair = ArrayPair(target, golden)
    found = pair.picture(ElementLimit(1e-3, 1e-3 * pair.typical_size()))
    assert (found.wrong, found.worst.at, found.worst.difference) == (1, [299 * 640], [2])


def test_of_very_many_wrong_elements_the_worst_are_listed():
    found = picture(np.arange(20_001.0), np.zeros(20_001))
    assert (found.wrong, found.worst.at) == (20_000, list(range(20_000, 19_000, -1)))


def test_two_fill_values_are_no_difference():
    found = picture(np.array([1.0, -1e9, 3.0]), np.array([1.0, -np.inf, 2.0]), masked=True)
    assert found.worst.at == [2] and found.cells.difference == [0, 0, 1]


def test_a_loss_scale_is_no_difference():
    golden = np.arange(6.0).reshape(2, 3)
    assert picture(golden * 1024, golden, scale=1024) is None
