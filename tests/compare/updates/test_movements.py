"""The bound of a weight's movement, and the stage of the step that is blamed."""

import pytest

from msprobe_core.compare.blame.movements import Disturbance, movement
from msprobe_core.compare.blame.updates import blame_step
from msprobe_core.compare.blame.weights import StateDifference
from tests.compare.updates.weights import START, snapshot, step, weight

TURNED, STRETCHED = {"ours": (0.955, 0.3)}, {"ours": (2, 0)}
VECTOR, QUIET, NOISY = {"shape": [4096]}, [1e-5] * 3, [0.2] * 3


@pytest.mark.parametrize(
    ("moved", "wrong_with", "right_with"),
    [
        (weight((1.001, 0)), Disturbance(0.0, same_inputs=True), Disturbance(1e-6)),
        (weight(**TURNED, step=step(is_adaptive=False)), Disturbance(1e-6), Disturbance(1e-2)),
        (weight(**TURNED, step=step(is_adaptive=False)), Disturbance(1e-6, QUIET), Disturbance(1e-6, NOISY)),
        (weight(**TURNED), Disturbance(1e-6, QUIET), Disturbance(1e-6)),
        (weight(**STRETCHED, **VECTOR), Disturbance(1e-6, QUIET), Disturbance(1e-6, QUIET[:1])),
        (weight(**STRETCHED), Disturbance(0.1, NOISY), Disturbance(0.9)),
        (weight((0, 0), **VECTOR), Disturbance(0.1), Disturbance(0.9)),
        (weight((0, 0), **VECTOR), Disturbance(0.9, expects_rest=True), Disturbance(0.9)),
    ],
    ids=["same_inputs", "noise", "momentum", "noisy_rows", "vector", "stretch", "standstill", "rest"],
)
def test_what_a_movement_is_held_to(moved, wrong_with, right_with):
    wrong, right = (movement(moved, "update", START, moved.after, given) for given in (wrong_with, right_with))
    assert wrong.error > wrong.bound
    assert right.error <= right.bound


def blamed(*weights):
    return [(found.stage, found.weights) for found in blame_step(weights, 1e-5, exact=False)[0]]


@pytest.mark.parametrize(("by_optimizer", "stages"), [((1, 0), [("outside", 1)]), ((0.5, 0), [])])
def test_code_beside_the_optimizer_counts_unless_it_does_the_other_optimizers_work(by_optimizer, stages):
    noisy = step(error=0.1, other_code=(True, False), by_optimizer=(START, snapshot(by_optimizer, (1, 0))))
    assert blamed(weight((1.01, 0), step=noisy, gradient_error=0.1)) == stages


@pytest.mark.parametrize(("factor", "stages"), [(1.5, [("update", 3)]), (1.1, [])])
def test_a_factor_that_all_matrices_share_shows_below_the_noise(factor, stages):
    noisy = {"step": step(error=0.05), "gradient_error": 0.05}
    assert blamed(*(weight((factor, 0), module=name, **noisy) for name in "abc")) == stages


@pytest.mark.parametrize(("error", "stages"), [(0.2, [("gradient", 1)]), (0.5, [])])
def test_a_halved_gradient_shows_unless_the_backward_pass_gave_as_much_error(error, stages):
    assert blamed(weight(step=step(norms=(1.0, 2.0), error=0.5), gradient_error=error)) == stages


@pytest.mark.parametrize(("count", "stages"), [(3, [("state", 3)]), (1, [])])
def test_state_is_lost_if_most_weights_lack_it(count, stages):
    states = [StateDifference("exp_avg", 1.0, (float(place >= count), 1.0)) for place in range(3)]
    assert blamed(*(weight((1, 0.001), module=str(state), step=step(state=state)) for state in states)) == stages
