"""A step against the steps before it, on findings that are made by hand."""

import pytest

from msprobe_core.account import Doubt
from msprobe_core.compare.combine.findings import Candidate, Findings
from msprobe_core.compare.combine.judgement import judge
from msprobe_core.compare.combine.outcomes import BEYOND_BOUND
from msprobe_core.compare.combine.step_errors import BoundaryError, StepErrors
from msprobe_core.compare.verdict import Part
from tests.compare.updates.weights import START, snapshot, weight


def findings(step, error, factor=0.0, drift=1e-3, before=START):
    """Of a step whose one module has this error in its output."""
    boundary = BoundaryError(error, factor, 0.0, "forward", "fc", "call", "call", "a.py:2", "b.py:2")
    kept = weight(before=before, after=before)
    errors = StepErrors(1e-5, drift, drift, 6e-3, 1e-3, {"row": boundary})
    return Findings(Part(step=step, rank=0, largest_error=error), weights={kept.key: kept}, errors=errors)


def after_usual_steps(usual, last):
    verdict = judge([*(findings(step, usual) for step in range(4)), last], [])
    return [cause.rule for cause in verdict.causes] + [doubt.reason for doubt in verdict.doubts]


@pytest.mark.parametrize(("error", "found"), [(0.05, ["sudden_error"]), (0.004, [])])
def test_a_jump_in_the_error(error, found):
    assert after_usual_steps(0.002, findings(4, error)) == found


@pytest.mark.parametrize(("factor", "found"), [(0.09, ["sudden_error"]), (0.03, [])])
def test_a_jump_in_the_norm(factor, found):
    assert after_usual_steps(0.05, findings(4, 0.1, factor)) == found


@pytest.mark.parametrize(("error", "found"), [(0.01, ["blamed"]), (0.003, [])])
def test_a_value_barely_beyond_its_bound_counts_if_its_error_is_new(error, found):
    last = findings(4, error)
    cause = last.errors.boundaries["row"].cause("row", "", error, 0.0)
    cause.rule = "blamed"
    last.candidates.append(Candidate(cause, False, 0.5, is_marginal=True))
    assert after_usual_steps(0.002, last) == found


@pytest.mark.parametrize(
    ("error", "drift", "found"), [(0.2, 0.05, []), (0.2, 0.001, [BEYOND_BOUND]), (0.6, 0.05, ["drifted_apart"])]
)
def test_an_error_that_has_grown_smoothly_with_the_drift(error, drift, found):
    last = findings(4, error, drift=drift)
    last.doubts.append(Doubt(BEYOND_BOUND, "the outputs differ"))
    assert after_usual_steps(0.18, last) == found


@pytest.mark.parametrize(("step", "causes", "doubts"), [(2, 1, 0), (2000, 0, 1)])
def test_weights_that_differ_before_the_first_step_may_have_drifted_if_it_is_late(step, causes, doubts):
    verdict = judge([findings(step, 0.05, drift=0.05, before=snapshot((7, 0), (0, 0)))], [])
    assert [cause.rule for cause in verdict.causes] == ["unrecorded_steps"] * causes
    assert [doubt.reason for doubt in verdict.doubts] == ["unrecorded_steps"] * doubts


@pytest.mark.parametrize(("moved", "causes", "doubts"), [(20, 1, 0), (10.5, 0, 1), (10.01, 0, 0)])
def test_weights_that_move_apart_in_a_gap(moved, causes, doubts):
    first, later = findings(0, 0.0), findings(10, 0.0, before=snapshot((moved, 0), (10, 0)))
    verdict = judge([first, later], [])
    assert (len(verdict.causes), len(verdict.doubts)) == (causes, doubts)
