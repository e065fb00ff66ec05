"""The parts of a verdict: the tolerance, the measurements, the standards and the tests of random ops."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from msprobe_core.check.criteria import randomness
from msprobe_core.check.criteria.metrics import measure
from msprobe_core.check.criteria.standards import STANDARDS, MeasuredTensor, objection, standard_for
from msprobe_core.check.criteria.tolerance import Noise, describe_place, worst_excess
from msprobe_core.numerics.dtypes import roundoff

DTYPES = st.sampled_from([np.float16, ml_dtypes.bfloat16, np.float32])


def excess(tested, reference):
    return worst_excess(tested, reference, Noise(roundoff(tested.dtype.name)))


@given(DTYPES, st.lists(st.integers(1, 40), max_size=3), st.integers(-12, 12), st.integers(0, 99))
def test_a_correctly_rounded_result_passes(dtype, shape, exponent, seed):
    reference = np.asarray(np.random.default_rng(seed).standard_cauchy(shape) * 10.0**exponent)
    with np.errstate(over="ignore"):
        assert excess(reference.astype(dtype), reference).score <= 1


@given(DTYPES, st.integers(0, 2999), st.integers(-3, 3))
def test_one_wrong_row_among_thousands_fails_however_small_it_is(dtype, row, exponent):
    reference = np.random.default_rng(0).normal(size=(3000, 64))
    reference[row] *= 10.0**exponent
    tested = reference.copy()
    tested[row] *= 1.03
    found = excess(tested.astype(dtype), reference)
    assert found.score > 1
    assert describe_place(found, reference.shape) == f"at [{row}, :]"


@pytest.mark.parametrize(
    ("tested", "reference", "passes"),
    [(np.nan, 1, False), (1, np.nan, False), (np.inf, -np.inf, False), (np.inf, 1e6, True), (np.nan, np.nan, True)],
)
def test_nan_and_inf_must_agree(tested, reference, passes):
    assert (excess(np.float16([0, tested]), np.float64([0, reference])).score <= 1) == passes


def test_the_measurements_of_a_small_example():
    reference = np.float32([1, 2, 4, 2**-12])
    tested = np.float16([1, 2 + 2**-8, 4, 2**-11])
    found = measure(tested, reference, "ulp")
    expected = {"max_error": 2**-8, "hundredth": 0.75, "thousandth": 0.5, "balance": 0.5, "small_wrong": 1.0}
    expected |= {"max_relative": 2**-9, "mean_relative": 2**-9 / 3, "rmse": 2**-8 / 3**0.5}
    expected |= {"max_ulp": 1024, "mean_ulp": 1026 / 4, "ulp_wrong": 0.5}
    assert {name: found[name] for name in expected} == pytest.approx(expected)


@pytest.mark.parametrize("standard", STANDARDS)
def test_each_standard_passes_a_right_result_and_fails_a_wrong_one(standard):
    reference = np.random.default_rng(0).normal(size=4096).astype(np.float32).astype(np.float64)
    right, wrong = (measure((reference * factor).astype(np.float32), reference, standard) for factor in (1, 1.01))
    verdicts = [
        objection(standard, STANDARDS[standard].apply(MeasuredTensor("op", "float32", ours, right)))
        for ours in (right, wrong)
    ]
    assert verdicts[0] == "" and standard in verdicts[1]


def test_the_op_chooses_its_standard():
    ops = ("__radd__", "masked_fill_", "bmm", "conv2d", "softmax")
    assert [standard_for(op, "float16", "operator") for op in ops] == [
        "absolute",
        "binary",
        "ulp",
        "thousandth",
        "benchmark",
    ]
    assert standard_for("softmax", "int64", "ulp") == "binary"


def test_dropout_must_drop_its_share_in_all_and_in_each_row():
    given = np.ones((64, 512))
    kept = np.random.default_rng(0).random(given.shape) > 0.1
    assert not randomness.dropout_objection("dropout", 0.1, given, kept)
    assert "of its input" in randomness.dropout_objection("dropout", 0.13, given, kept)
    kept[7] = False
    assert "100.0% of row 7" in randomness.dropout_objection("dropout", 0.11, given, kept)


def test_a_sampler_must_have_the_references_distribution():
    ours, theirs = np.random.default_rng(0).normal(size=(2, 50_000))
    assert not randomness.sample_objection(ours, theirs)
    assert randomness.sample_objection(ours * 1.2, theirs)
