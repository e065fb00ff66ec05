"""A seeded part of the fault benchmark."""

from itertools import cycle

import pytest

from benchmarks.faults.cases import FAULTS, HEALTHY, Case
from benchmarks.faults.scoring import dumps_of, miss
from benchmarks.faults.training import DOWNLOADS
from msprobe import compare

QUICK = [case for case in HEALTHY + FAULTS if case.model not in DOWNLOADS and "two_ranks" not in case.both]
PORTS = [case for case in QUICK if "mindspore" in case.target]
WITHIN_PYTORCH = [case for case in QUICK if case not in PORTS]


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return tmp_path_factory.mktemp("faults")


def verdict(store, case, task="statistics", level="mix"):
    return compare(*dumps_of(case, task, level, store))


@pytest.mark.parametrize("case", WITHIN_PYTORCH[::4] + PORTS[::3], ids=str)
def test_calls_from_statistics(store, case):
    assert miss(case, verdict(store, case)) == ""


@pytest.mark.parametrize("case", WITHIN_PYTORCH[1::14], ids=str)
def test_calls_from_tensors(store, case):
    assert miss(case, verdict(store, case, task="tensor")) == ""


@pytest.mark.parametrize(("case", "task"), list(zip(PORTS, cycle(["statistics", "tensor"]))), ids=str)
def test_porting_mistakes_from_modules_alone(store, case, task):
    assert miss(case, verdict(store, case, task, "L0")) == ""


@pytest.mark.parametrize(
    ("case", "phase", "words"),
    [
        (Case("encoder", "mindspore default_eps@1"), "forward", "epsilon is 1e-07 here and 1e-05 in the golden run"),
        (Case("decoder", "concatenated:layers.1.attn.qkv.weight"), "forward", "same values in another order"),
        (Case("decoder", "no_bias@2"), "forward", "bias exists only in the golden run"),
        (Case("decoder", "stray_cast@2"), "forward", "rounded to bfloat16"),
        (Case("decoder", "nan@1"), "forward", "NaN first appears"),
        (Case("decoder", "two_percent@1"), "forward", "1.02 times the golden one"),
        (Case("encoder", "extra_tanh@1"), "forward", "(tanh, at "),
        (Case("encoder", "other_data"), "forward", "the input data differs"),
        (Case("decoder", "detached_value@2"), "backward", "detach cuts the gradient here"),
        (Case("decoder", "not_rescaled", both="accumulate"), "backward", "2 times the golden one"),
        (Case("decoder", "double_rate", both="adam", steps=2), "optimizer", "2 times as far"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_the_reason_is_given(store, case, phase, words):
    first = verdict(store, case).causes[0]
    assert (first.phase, first.step) == (phase, 0)
    assert words in first.message
    assert ".py:" in first.source


def test_the_wrong_gradients_that_follow_a_forward_fault_do_not_hide_it(store):
    first = verdict(store, Case("cnn", "mindspore pool_stride@1")).causes[0]
    assert (first.phase, first.module) == ("forward", "levels.1.shrink")


def test_a_transposed_weight_is_recognised_from_tensors(store):
    case = Case("encoder", "transposed:layers.2.attn.k.weight")
    assert verdict(store, case, "tensor", "L0").causes[0].message == "weight is transposed"


@pytest.mark.parametrize(
    ("changes", "modules"),
    [
        ("default_eps@0 softmax_axis@2", ["layers.0.norm2", "layers.2.attn"]),
        ("softmax_axis@0 default_eps@3", ["layers.0.attn", "layers.3.norm2"]),
        ("two_percent@0 no_scale@2", ["layers.0.mlp", "layers.2.attn"]),
        ("gate_and_up_swapped@1 corrupted:head.weight", ["layers.1.mlp", "head"]),
        ("stray_cast@3 wrong_backward@0", ["layers.3.mlp", "layers.0.mlp"]),
    ],
)
def test_independent_faults_are_each_reported_and_nothing_else(store, changes, modules):
    assert [cause.module for cause in verdict(store, Case("decoder", changes)).causes] == modules


def test_a_difference_is_followed_back_to_the_rank_that_made_it(store):
    causes = verdict(store, Case("decoder", "no_scale@1 on_rank_1", both="two_ranks")).causes
    assert [(cause.rank, cause.module) for cause in causes] == [(1, "layers.1.attn")]


def test_rounded_rotary_angles_are_found_from_modules_alone(store):
    """The table is computed from large integers, which cannot cancel."""
    (case,) = (case for case in FAULTS if (case.model, case.target) == ("decoder", "cast_everything"))
    assert miss(case, verdict(store, case, "statistics", "L0")) == ""
