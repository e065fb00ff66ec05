"""Each term of a bound and each test beside it, on NumPy calls: a run that must trigger it, and one that must not."""

from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest

from msprobe_core.compare.blame.dilution import may_be_cancellation
from msprobe_core.compare.graph.nodes import Observation
from msprobe_core.compare.pair.estimate import Difference, Rows
from msprobe_core.compare.predict import constants as c
from msprobe_core.compare.predict.forward import forecast
from msprobe_core.compare.predict.rows import RowModel
from tests.compare.built_runs import NOISE, WEIGHT, X, diagnose, normal

OPS = {
    "Linear": lambda x: x @ WEIGHT.T,
    "Tanh": np.tanh,
    "Round": lambda x: np.round(30 * x),
    "LayerNorm": lambda x: (x - x.mean(-1, keepdims=True)) / x.std(-1, keepdims=True),
    "Custom": lambda x: x - x.mean(-1, keepdims=True),
    "Dropout": lambda x: x / 100,
}
OTHER_NOISE = normal(64, 32, seed=3)


def chain(op, given=X, dtype=np.float16):
    """A program in which `first` may add noise, and `second`, whose class is `op`, may have a fault."""

    def program(builder, noise=0.0, fault=np.copy):
        hidden = (1.5 * given * (1 + noise * normal(*given.shape, seed=2))).astype(dtype)
        output = fault(OPS[op](hidden.astype(np.float32))).astype(dtype)
        builder.add_call("first", "First", given.astype(dtype), hidden)
        builder.add_call("second", op, hidden, output, {"weight": WEIGHT.astype(dtype)} if op == "Linear" else {})
        builder.add_call("", "Net", given.astype(dtype), output)

    return program


def result_of(diagnosis):
    (value,) = [value for value in diagnosis.observations if value.call.module == "second" and value.role == "output"]
    return value


# By term: a program whose healthy error needs it, and one that must not be given it.
TERMS = {
    "jump": (chain("Round", X / 10), chain("Tanh", X / 10)),
    "cancellation": (chain("LayerNorm", X + 100), chain("LayerNorm")),
    "underflow": (chain("Linear", X * 1e-6), chain("Linear", X * 1e-6, np.float32)),
}


@pytest.mark.parametrize("term", TERMS)
def test_a_term_is_given_only_where_it_is_earned(term, tmp_path):
    needs, lacks = TERMS[term]
    diagnosis = diagnose(tmp_path / "needs", needs, {"noise": 1e-3})
    value = result_of(diagnosis)
    assert value.error > 0 and not diagnosis.findings
    assert max(value.terms.named().items(), key=lambda item: item[1])[0] == term
    other = result_of(diagnose(tmp_path / "lacks", lacks, {"noise": 1e-3}))
    assert other.error > 0 and getattr(other.terms, term) <= 0.01 * other.allowed


def noisy(size, noise=OTHER_NOISE):
    return lambda output: output * (1 + size * noise)


@pytest.mark.parametrize("floor", ["noise", "reference"])
@pytest.mark.parametrize(("shown", "is_explained"), [(1e-2, True), (1e-4, False)])
def test_a_measured_term_explains_an_error_of_its_own_size(floor, shown, is_explained, tmp_path):
    program, floors = chain("Linear", dtype=np.float32), {floor: {"fault": noisy(shown, NOISE)}}
    value = result_of(diagnose(tmp_path, program, {"fault": noisy(1e-2)}, **floors))
    assert shown < value.terms.measured < 5 * shown
    assert value.is_suspect != is_explained


def with_rows(rows, factor):
    def change(output):
        output = output.copy()
        output[rows] *= factor
        return output

    return change


LARGE = normal(4096, 512, seed=4)
# By test: the program, a fault within the bound of the whole error that it must find, and that fault's kind.
DIRECTIONS = {
    "offset_or_factor, factor": (chain("Linear"), lambda output: output * 1.015, "factor"),
    "offset_or_factor, offset": (chain("Linear"), lambda output: output + 0.02, "offset"),
    "other_norm": (chain("Custom"), lambda output: output * 1.05, "factor"),
}


@pytest.mark.parametrize(("program", "fault", "kind"), DIRECTIONS.values(), ids=DIRECTIONS)
def test_an_error_with_a_direction_departs_and_noise_of_its_size_does_not(program, fault, kind, tmp_path):
    directed = result_of(diagnose(tmp_path / "fault", program, {"noise": 1e-2, "fault": fault}))
    assert directed.error < directed.allowed and directed.departure.kind == kind
    random = result_of(diagnose(tmp_path / "noise", program, {"noise": 1e-2, "fault": noisy(directed.error)}))
    assert random.error > 0.7 * directed.error and random.departure is None


@pytest.mark.parametrize(("value", "kind"), [(24.0, "extreme"), (9.0, None)])
def test_one_gross_element_of_a_large_tensor_shows_in_its_extreme(value, kind, tmp_path):
    def fault(output):
        output[5, 7] = value
        return output

    found = result_of(diagnose(tmp_path, chain("Custom", LARGE), {"fault": fault}))
    assert (found.departure and found.departure.kind) == kind


@pytest.mark.parametrize("op", ["Linear", "Custom"])
@pytest.mark.parametrize(("factor", "is_wrong"), [(1.02, True), (1.003, False)])
def test_one_wrong_row_is_beyond_the_bound_of_rows(op, factor, is_wrong, tmp_path):
    value = result_of(diagnose(tmp_path, chain(op), {"noise": 1e-3, "fault": with_rows(9, factor)}))
    assert value.error < value.allowed
    assert (value.worst_row > value.row_allowed) == is_wrong


@pytest.mark.parametrize(("factor", "is_wrong"), [(-1.0, True), (1.3, False)])
def test_one_row_of_a_gradient_counts_only_if_it_is_grossly_wrong(factor, is_wrong, tmp_path):
    def program(builder, fault=np.copy):
        output, sent = X @ WEIGHT.T, fault(NOISE @ WEIGHT)
        layer = builder.add_call("second", "Linear", X, output, {"weight": WEIGHT})
        model = builder.add_call("", "Net", X, output)
        builder.add_gradients(layer, NOISE, sent)
        builder.add_gradients(model, NOISE, sent)

    diagnosis = diagnose(tmp_path, program, {"fault": with_rows(9, factor)})
    value = next(value for value in diagnosis.observations if value.error)
    assert value.phase == "backward" and (value.worst_row > value.row_allowed) == is_wrong


ALIGNED = X + 3 * np.linalg.svd(WEIGHT)[2][0] * np.sqrt(32)  # along the direction that the weight magnifies most


@pytest.mark.parametrize(
    ("given", "fault", "is_sketched"),
    [(ALIGNED, noisy(1e-2), True), (ALIGNED, with_rows(0, 1.1), False), (X, with_rows(0, 1.1), True)],
)
def test_an_error_in_one_row_scatters_only_behind_a_dominant_direction(given, fault, is_sketched, tmp_path):
    diagnosis = diagnose(tmp_path, chain("Linear", given), {"noise": 1e-2, "fault": fault})
    assert forecast(diagnosis.graph, result_of(diagnosis)).is_sketched == is_sketched


@pytest.mark.parametrize(("of_weight", "bound"), [(True, 2.0), (False, 0.3)])
def test_one_row_of_a_weights_gradient_may_hold_all_the_error_that_arrives(of_weight, bound):
    rows = Rows(1.0, 0.04, (7,), False, gross=1.0)
    leaf = SimpleNamespace(tensor=SimpleNamespace(shape=(1600, 64)))
    gradient = Observation([], leaf, leaf, Difference(0.05, "fingerprints", "", rows), None, None, "backward", "output")
    gradient.of_weight, gradient.inherited, gradient.row_peak = of_weight, 0.05, 0.05
    assert RowModel(1e-2).bound(gradient, is_tight=False) == pytest.approx(bound)


def padded(builder, fault=np.copy):
    """The last 6 positions of the second sequence are padding. The op inside `act` has no sketch of its rows."""
    x, mask = X.reshape(4, 16, 32), np.ones((4, 16), np.int64)
    mask[1, 10:] = 0
    hidden = fault(x @ WEIGHT.T)
    output = np.tanh(hidden)
    builder.add_call("fc", "Linear", x, hidden, {"weight": WEIGHT})
    builder.add_op("act", "tanh", hidden, output)
    builder.add_call("act", "Activation", hidden, output)
    builder.add_call("", "Net", {"x": x, "attention_mask": mask}, output)


@pytest.mark.parametrize(("rows", "blamed"), [(np.s_[1, 10:], []), (np.s_[2, 10:], ["fc"])])
def test_only_padded_rows_may_differ(rows, blamed, tmp_path):
    diagnosis = diagnose(tmp_path, padded, {"fault": with_rows(rows, 3.0)})
    assert [cause.module for _, cause in diagnosis.findings] == blamed


def test_padding_that_was_left_out_of_an_input_is_left_out_of_its_output(tmp_path):
    def program(builder, noise=0.0):
        x, mask = X.reshape(4, 16, 32), np.ones((4, 16), np.int64)
        mask[1, 10:] = 0
        hidden = x * (1 + noise * NOISE.reshape(x.shape) * np.where(mask, 1, 20)[..., None]).astype(np.float32)
        output = hidden @ WEIGHT.T
        output[1, 10:] *= 0.65  # the padding's share of the error falls from six times that of the rest to under four
        builder.add_call("first", "First", x.astype(np.float16), hidden.astype(np.float16))
        builder.add_call("second", "Linear", hidden.astype(np.float16), output.astype(np.float16), {"weight": WEIGHT})
        builder.add_call("", "Net", {"x": x.astype(np.float16), "attention_mask": mask}, output.astype(np.float16))

    diagnosis = diagnose(tmp_path, program, {"noise": 1e-3})
    assert result_of(diagnosis).error < 1.5e-3 and not diagnosis.findings


CANCELLATIONS = {
    "unknown code with a small result": (chain("Custom", X + 100), 0.03, True),
    "a result of the usual size": (chain("Custom"), 0.03, False),
    "a known op": (chain("Dropout", X + 100), 0.03, False),
    "a gross error": (chain("Custom", X + 1000), 0.4, False),
}


@pytest.mark.parametrize(("program", "error", "may_be"), CANCELLATIONS.values(), ids=CANCELLATIONS)
def test_only_unknown_code_with_a_small_result_may_have_cancelled(program, error, may_be, tmp_path):
    diagnosis = diagnose(tmp_path, program, {"fault": noisy(error)})
    value = result_of(diagnosis)
    assert value.is_beyond_bound and may_be_cancellation(diagnosis.graph, value) == may_be


@pytest.mark.parametrize(("move", "is_pooled"), [(np.transpose, True), (lambda x: np.tanh(x.T), False)])
def test_a_low_estimate_is_pooled_with_that_of_the_same_elements(move, is_pooled, tmp_path):
    def program(builder, noise=0.0):
        hidden = X * (1 + noise)
        builder.add_op("first", "custom", X, hidden)
        builder.add_op("second", "custom", hidden, np.ascontiguousarray(move(hidden)))

    runs = [diagnose(tmp_path / str(seed), program, {"noise": 1e-3 * normal(64, 32, seed=seed)}) for seed in range(8)]
    low = [value for value in map(result_of, runs) if value.error < value.inherited]
    assert low
    assert all((value.error < value.carried < value.inherited) == is_pooled for value in low)


@pytest.mark.parametrize(("size", "kept", "is_blamed"), [(1.25e-2, 0.05, True), (3e-2, 0.0, False)])
def test_a_kernels_error_counts_unless_it_is_plainly_undone(size, kept, is_blamed, tmp_path):
    """The mean of the two halves keeps a share of it, which hides in the noise that came in."""

    def program(builder, size=0.0, noise=0.0):
        x, weight = (1 + X / 8).astype(np.float16), np.eye(32, dtype=np.float16)
        given = (1 + X / 8 + noise * normal(64, 32, seed=5)).astype(np.float16)
        fault = np.concatenate([NOISE[:32], (2 * kept - 1) * NOISE[:32]])
        hidden = (given @ weight + size * fault).astype(np.float16)
        output = hidden.reshape(2, 32, 32).mean(0)
        builder.add_op("noisy", "custom", x, given)
        builder.add_op("kernel", "linear", [given, weight], hidden)
        builder.add_op("average", "mean", hidden, output)
        builder.add_call("", "Net", x, output)

    diagnosis = diagnose(tmp_path, program, {"size": size, "noise": 1.5e-3})
    assert ("kernel" in [cause.module for _, cause in diagnosis.findings]) == is_blamed


@pytest.mark.parametrize(("offset", "kind"), [(0.003, "range"), (0.0, None)])
def test_a_range_that_the_function_cannot_give_shows_behind_any_noise(offset, kind, tmp_path):
    diagnosis = diagnose(tmp_path, chain("Tanh"), {"noise": 5e-2, "fault": lambda output: output + offset})
    value = result_of(diagnosis)
    assert value.error < value.allowed
    assert (value.departure and value.departure.kind) == kind


def with_gradients(op):
    """The gradient that comes back is a few percent off, as behind a ReLU. `fault` changes that of the weight."""

    def program(builder, noise=0.0, fault=np.copy):
        output, incoming = X @ WEIGHT.T, NOISE * (1 + noise * OTHER_NOISE)
        layer = builder.add_call("layer", op, X, output, {"weight": WEIGHT})
        relu = builder.add_call("relu", "ReLU", output, output.clip(0).astype(ml_dtypes.bfloat16))
        root = builder.add_call("", "Net", X, output.clip(0).astype(ml_dtypes.bfloat16))
        builder.add_gradients(relu, [NOISE * (1 + noise / 10 * OTHER_NOISE)], [incoming])
        builder.add_gradients(layer, [incoming], [incoming @ WEIGHT], {"weight": fault(incoming.T @ X)})
        builder.add_gradients(root, [NOISE * (1 + noise / 10 * OTHER_NOISE)], [incoming @ WEIGHT])

    return program


def gradient_of_weight(folder, op, **changes):
    diagnosis = diagnose(folder, with_gradients(op), {"noise": 0.055, **changes})
    (gradient,) = diagnosis.graph.weight_gradients
    return gradient


def test_a_known_layer_magnifies_error_as_its_op_does(tmp_path):
    known, unknown = (gradient_of_weight(tmp_path / op, op) for op in ("Linear", "Custom"))
    assert known.terms.inherited == pytest.approx(c.GAIN * c.SCATTER_GAIN * known.inherited)
    assert unknown.terms.inherited == pytest.approx(c.REGION_GAIN * known.terms.inherited)
    assert not known.is_suspect


def test_a_halved_gradient_departs_within_its_wide_bound(tmp_path):
    gradient = gradient_of_weight(tmp_path, "Custom", fault=lambda gradient: gradient / 2)
    assert gradient.error < gradient.allowed
    assert gradient.departure.kind == "factor"
