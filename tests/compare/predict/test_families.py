"""Each family's prediction against the error that noise really gives the op's result, in NumPy."""

import numpy as np
import pytest
from msgspec.structs import replace

from msprobe_core.compare.predict import constants as c
from msprobe_core.compare.predict import families
from msprobe_core.compare.predict.operation import Operand, Operation
from msprobe_core.compare.predict.rounding import Computation, general_gain, jump_bound, rounding

NOISE = 1e-3


def rms(array):
    return float(np.sqrt(np.mean(array**2)))


def softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def layer_norm(x, weight):
    return (x - x.mean(-1, keepdims=True)) / x.std(-1, keepdims=True) * weight


def ask(family, op, function, arrays, seed=0):
    """The prediction, and the true error of the result where each operand has the same relative noise."""
    draw = np.random.default_rng(100 + seed)
    exact = function(*arrays)
    noisy = function(*(array + NOISE * rms(array) * draw.standard_normal(array.shape) for array in arrays))
    names = ("input", "weight", "value")
    operands = [Operand(a.shape, rms(a), float(a.mean()), NOISE, NOISE, name=name) for a, name in zip(arrays, names)]
    return family(Operation(op, operands, Operand(exact.shape, rms(exact)))), rms(noisy - exact) / rms(exact)


def normal(*shape, seed=1):
    return np.random.default_rng(seed).standard_normal(shape)


A, B, W = normal(64, 128), normal(64, 128, seed=2), normal(32, 128, seed=3)
PREDICTED = {
    "moving": (families.moving, "transpose", np.transpose, [A]),
    "adding": (families.adding, "add", np.add, [A, 5 * B]),
    "cancelling": (families.adding, "sub", np.subtract, [A, A + B / 100]),
    "multiplying": (families.multiplying, "mul", np.multiply, [A, B]),
    "large meets small": (families.multiplying, "mul", np.multiply, [np.exp(A), np.exp(-A)]),
    "dividing": (families.dividing, "div", lambda x: x / 8, [A]),
    "matrix product": (families.matrix_product, "linear", lambda x, w: x @ w.T, [A, W]),
    "product that cancels": (
        families.matrix_product, "linear", lambda x, w: x @ w.T, [A + 30, W - W.mean(1, keepdims=True)],
    ),
    "normalising": (families.normalising, "layernorm", layer_norm, [A, 1 + B[0] / 4]),
    "normalising a large mean": (families.normalising, "layernorm", layer_norm, [A + 50, 1 + B[0] / 4]),
    "activation": (families.activation, "relu", lambda x: x.clip(0), [A]),
    "sparse activation": (families.activation, "relu", lambda x: x.clip(0), [A - 2]),
    "attention": (families.attention, "attention", lambda q, k, v: softmax(q @ k.T / 128**0.5) @ v, [A, B, A[::-1]]),
}  # fmt: skip


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("case", PREDICTED.values(), ids=PREDICTED)
def test_the_prediction_is_near_the_true_error(case, seed):
    prediction, error = ask(*case, seed)
    assert 0.5 < error / prediction.error < 1.4


def with_rows(exact, noisy, name="input"):
    """An operand as it is measured. A row's error is relative to its own size, or to the typical row's."""
    sizes = np.linalg.norm(exact, axis=-1)
    rows = np.linalg.norm(noisy - exact, axis=-1) / np.maximum(sizes, np.median(sizes))
    errors = rms(noisy - exact) / rms(exact), float(np.median(rows)), float(rows.max())
    return Operand(exact.shape, rms(exact), 0.0, *errors, name=name, crest=abs(exact).max() / rms(exact))


def changed(array, place, amount):
    array = array.copy()
    array[place] += amount
    return array


MASSIVE, SPARSE = changed(A, (0, 0), 1e4), changed(changed(A - 10, (..., 1), 14), (0, 0), 70)
ONE_ROW = {
    "a massive row hides a wrong one until a norm": (
        families.normalising, "layernorm", lambda x: layer_norm(x, 1), [MASSIVE], [changed(MASSIVE, 5, B[0] / 5)],
    ),
    "the error lies in the element that a ReLU passes": (
        families.activation, "relu", lambda x: x.clip(0), [SPARSE], [changed(SPARSE, (0, 0), 3)],
    ),
    "massive activations cancel": (
        families.adding, "add", np.add, [changed(A, (0, 0), 300), changed(B, (0, 0), -280)],
        [changed(A, (0, 0), 303), changed(B, (0, 0), -277)],
    ),
}  # fmt: skip


@pytest.mark.parametrize(("family", "op", "function", "exact", "noisy"), ONE_ROW.values(), ids=ONE_ROW)
def test_the_error_of_one_row_may_come_to_weigh_more(family, op, function, exact, noisy):
    operands, result = list(map(with_rows, exact, noisy)), with_rows(function(*exact), function(*noisy))
    prediction = family(Operation(op, operands, replace(result, error=0.0, row_error=0.0, worst_row=0.0)))
    assert 0.4 < result.error / prediction.error < 1.6
    worst_row = max(operand.worst_row for operand in operands) * prediction.row_gain
    assert result.worst_row < c.WORST_ROW_GAIN * worst_row


MAGNIFIED = {
    "steep": (families.steep, "exp", np.exp, [A], [A + 60]),
    "logarithm": (families.logarithm, "log", np.log, [50 + A], [1 + A / 100]),
    "reducing": (families.reducing, "sum", lambda x: x.sum(-1), [A], [A - 0.99 * A.mean(-1, keepdims=True)]),
    "distance": (families.distance, "l1loss", lambda a, b: abs(a - b).mean(-1), [A, B], [A, A + B / 100]),
}


@pytest.mark.parametrize(("family", "op", "function", "usual", "hard"), MAGNIFIED.values(), ids=MAGNIFIED)
def test_only_an_ill_conditioned_call_earns_a_magnification(family, op, function, usual, hard):
    assert ask(family, op, function, usual)[0].magnification < 1.3
    prediction, error = ask(family, op, function, hard)
    assert prediction.magnification > 10
    assert error < c.GAIN * NOISE * prediction.magnification


def test_rounding_grows_with_the_ops_in_a_row_and_with_a_library_function():
    one_op = Computation(2.0**-8)
    assert rounding(one_op) == pytest.approx(2.0**-7, rel=0.01)
    assert rounding(replace(one_op, is_region=True, steps=1)) == rounding(one_op)
    assert rounding(replace(one_op, is_region=True)) == pytest.approx(2 * rounding(one_op), rel=0.01)
    assert rounding(Computation(c.FLOAT32)) < c.LIBRARY == rounding(Computation(c.FLOAT32, is_approximated=True))


def test_only_unknown_code_has_the_widest_gain():
    region = Computation(c.FLOAT32, is_region=True)
    assert general_gain(replace(region, is_simple=True)) < general_gain(Computation(c.FLOAT32)) < general_gain(region)


def test_a_jump_turns_an_error_into_its_root():
    gradient = normal(1000, 100, seed=4)
    inputs = normal(1000, 100)
    flipped = gradient * ((inputs > 0) != (inputs + NOISE * normal(1000, 100, seed=5) > 0))
    error = rms(flipped) / rms(gradient * (inputs > 0))
    assert c.GAIN * NOISE < error < jump_bound(NOISE, inputs.size, 0.0)
    assert jump_bound(0.0, inputs.size, 1.0) == 0


@pytest.mark.parametrize(("part", "gain"), [(np.s_[:, :64], 2**0.5), (np.s_[:32], 1.0)])
def test_only_a_part_of_each_row_can_gather_that_rows_error(part, gain):
    prediction, _ = ask(families.moving, "chunk", lambda x: x[part], [A])
    assert prediction.row_gain == pytest.approx(gain)


@pytest.mark.parametrize(("crest", "gain"), [(16.0, 2.0), (3.0, 1.0)])
def test_a_norm_whose_weight_has_outliers_gives_its_rows_unequal_gains(crest, gain):
    given, weight = Operand((64, 128), 1.0, error=NOISE), Operand((128,), 1.0, name="weight", crest=crest)
    assert families.normalising(Operation("layernorm", [given, weight], Operand((64, 128), 1.0))).row_gain == gain
