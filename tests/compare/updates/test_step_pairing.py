"""Steps are paired by their weights, and then by their batches."""

import numpy as np
import pytest

from msprobe_core.compare.align.steps import RecordedSteps, StepContent, match_steps


def run(steps, first=None, seed=0, noise=0.0, each=1, batch=lambda step: step, read=None):
    """The `steps` of one training, numbered from `first`. Some weights are frozen; `each` steps make an update."""
    walk = np.random.default_rng(seed).normal(size=(400, 9, 4)).cumsum(0) * 1e-3
    walk[:, :4] = 0
    shift = 0 if first is None else steps[0] - first

    def content(number):
        if read is not None:
            read.add(number)
        off = noise * np.random.default_rng(99).normal(size=(9, 4))
        return StepContent(dict(enumerate((1 + walk[(number + shift) // each] + off).tolist())), batch(number + shift))

    return RecordedSteps([step - shift for step in steps], content)


def first_pair(ours, theirs):
    match = match_steps(ours, theirs)
    return match and (match.ours, match.theirs)


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("noise", [0.0, 1e-4])
def test_a_resumed_run_finds_its_place_on_either_side(seed, noise):
    start = 1 + 7 * seed
    whole, resumed = run(range(80), seed=seed), run(range(start, start + 5), 0, seed, noise)
    assert first_pair(resumed, whole) == (0, start)
    assert first_pair(whole, resumed) == (start, 0)


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("noise", [0.0, 1e-4, 1e-3, 1e-2, 1.0])
def test_runs_that_count_alike_keep_their_numbers_however_far_apart(seed, noise):
    steps = range(20, 40)
    assert first_pair(run(steps, seed=seed, noise=noise, batch=lambda step: step + 1), run(steps, seed=seed)) is None


def test_runs_that_begin_alike_are_read_no_further():
    read = set()
    assert first_pair(run(range(50), read=read), run(range(50), read=read)) is None
    assert read == {0}


def test_the_weights_outweigh_a_loader_that_begins_anew():
    assert first_pair(run(range(5, 8), 0, batch=lambda step: step - 5), run(range(8))) == (0, 5)


def test_the_batch_chooses_among_micro_batches():
    assert first_pair(run(range(9, 12), 0, each=4), run(range(16), each=4)) == (0, 9)


def test_a_resumed_run_that_keeps_its_numbers():
    assert first_pair(run(range(5, 8)), run(range(8))) == (5, 5)


def test_steps_that_the_other_run_lacks_find_no_place():
    assert first_pair(run(range(3)), run(range(20, 23))) is None
