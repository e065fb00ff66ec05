import math

import numpy as np
import pytest
from hypothesis import given, settings

from msprobe_core.numerics.row_format import sketch_width
from msprobe_core.numerics.row_sketch import RESOLUTION, RowSketch, leading_shape
from msprobe_core.numerics.summary import summarise, summarise_with_numpy
from tests.numerics.arrays import arrays

of = RowSketch.of


def with_numpy(array):
    return RowSketch.from_stored(summarise_with_numpy(array, sketch_width(array.shape)).sketch, array.shape)


PATHS = pytest.mark.parametrize("path", [of, with_numpy])


def by_definition(array):
    rows = array.astype(np.float64).reshape(*leading_shape(array.shape), -1)
    rows = np.where(np.isfinite(rows) & ~((rows <= -9000) & bool(summarise(array).masked)), rows, 0)
    turns = np.outer(np.arange(rows.shape[-1]), [0x61C88647, 0x279A7459]) % 2**32 / 2**32
    norms = np.hypot.reduce(rows, axis=-1, initial=0)
    return RowSketch(rows.shape[-1], np.asarray(norms), np.asarray(rows.sum(-1)), rows @ np.exp(2j * np.pi * turns))


def assert_same(found, expected):
    assert (found.shape, found.width) == (expected.shape, expected.width)
    assert np.all(found.distances(expected) <= RESOLUTION * expected.norms)


def random(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


@PATHS
@settings(max_examples=60)
@given(arrays())
def test_a_sketch_follows_the_format(path, array):
    assert_same(path(array), by_definition(array))


@PATHS
@pytest.mark.parametrize("shape", [(3, 511), (3, 513), (9, 2008), (2, 40_000), (300_000,), (70, 70, 3), (9, 20, 30, 8)])
def test_widths_at_the_edges_of_segments_blocks_and_pieces(path, shape):
    for array in (random(*shape), random(*shape) + 100, np.full(shape, 0.1, np.float32)):
        assert_same(path(array), by_definition(array))


@PATHS
def test_each_row_keeps_its_precision_at_any_magnitude(path):
    array = (random(77, 600) * np.logspace(-40, 36, 77)[:, None]).astype(np.float32)
    array[5] = 0
    for scaled in (array, random(4, 50) * np.float64(1e300), random(4, 50).astype(np.float64) * 1e-300):
        assert_same(path(scaled), by_definition(scaled))


@pytest.mark.parametrize(
    ("shape", "leading"),
    [
        ((), ()),
        ((10**9,), ()),
        ((2, 4, 16, 8), (2, 4, 16)),
        ((8, 4096, 4096), (8, 4096)),
        ((262_208, 1152), (262_208,)),
        ((2, 4096, 32, 128), (2, 4096)),
        ((256, 256, 3, 3), (256,)),
        ((32, 64, 56, 56), (32, 64)),
        ((10**6, 64), ()),
    ],
)
def test_what_a_row_is(shape, leading):
    assert leading_shape(shape) == leading


def test_rows_are_picked_and_joined_as_the_tensors_are():
    array = random(3, 5, 40)
    sketch, mask = of(array), array[..., 0] > 0
    assert_same(sketch[1, 2], of(array[1, 2]))
    assert_same(sketch[..., [4, 0]], of(array[:, [4, 0]]))
    assert_same(sketch[mask], of(array[mask]))
    assert_same(sketch.transpose(1, 0).reshape(-1), of(array.transpose(1, 0, 2).reshape(-1, 40)))
    assert_same(RowSketch.concatenate([sketch[:, :2], sketch[:, 2:]], axis=-1), sketch)
    assert sketch.norm == pytest.approx(np.linalg.norm(array))


@pytest.mark.parametrize("shape", [(6, 100), (100,)])
def test_column_shards_join_in_their_order_only(shape):
    array = random(*shape)
    shards = [of(part) for part in np.split(array, [32, 64], axis=-1)]
    assert_same(RowSketch.side_by_side(shards), of(array))
    assert RowSketch.side_by_side([shards[1], shards[0], shards[2]]).distance(of(array)) > 0.3 * of(array).norm


def test_shards_of_a_convolution_and_of_a_flat_buffer_join():
    weight = random(64, 32, 3, 3)
    whole = of(weight)
    halves = [of(half).merged(2) for half in np.split(weight, 2, axis=1)]
    assert (whole.shape, of(weight[:32]).shape) == ((64, 32), (32, 32, 3))
    assert_same(RowSketch.side_by_side(halves), whole.merged())
    assert_same(*RowSketch.concatenate([of(weight[:32]), of(weight[32:])]).alike(whole))
    assert_same(RowSketch.side_by_side([of(part) for part in np.split(weight.ravel(), [1001])]), whole.flattened())
    with pytest.raises(ValueError):
        whole.alike(of(random(64, 100)))


def test_partial_sums_add_up_and_their_norms_are_estimates():
    parts = random(2, 200, 64)
    mean, added = of(parts.mean(0)), (of(parts[0]) + of(parts[1])) * 0.5
    assert max(added.distance(mean), (0.5 * of(parts).sum(0)).distance(mean)) < RESOLUTION * mean.norm
    assert not added.exact_norms and added.norm == pytest.approx(mean.norm, rel=0.1)


def test_distances_are_estimated_down_to_float32_rounding():
    array = random(200, 768)
    assert of(array).distance(by_definition(array)) < 1.5e-7 * np.linalg.norm(array)
    for other in (array + 2e-6 * random(200, 768, seed=1), array * np.float32(1.001), array + np.float32(1e-4)):
        assert of(other).distance(of(array)) == pytest.approx(np.linalg.norm(other - array), rel=0.15)
    spoilt = array.copy()
    spoilt[41, 7] += 0.01
    squared = of(spoilt).squared_distances(of(array))
    assert squared.argmax() == 41 and math.sqrt(squared.sum()) == pytest.approx(0.01, rel=0.01)


def test_shuffled_rows_are_matched_by_their_features():
    array, order = random(64, 96), np.random.default_rng(0).permutation(64)
    shuffled = of(array[order].astype(np.float16)).features
    assert np.linalg.norm(shuffled[:, None] - of(array).features, axis=-1).argmin(1).tolist() == order.tolist()
