"""Weights and their steps, made by hand."""

import math

from msprobe_core.compare.blame.weights import ComparedWeight, Snapshot, Step
from msprobe_core.compare.pair.estimate import Difference


def snapshot(ours, theirs=None):
    """Of a weight with two projections, which begins as (100, 100) and has moved by `ours` and by `theirs`."""
    ours, theirs = ([100 + part for part in moved] for moved in (ours, theirs or ours))
    return Snapshot(ours, theirs, Difference(math.dist(ours, theirs) / math.hypot(*ours), "fingerprints"), 1e-4)


START = snapshot((0, 0))


def step(**changes):
    usual = Step("step", "step", "a.py:1", "b.py:1", (1.0, 1.0), 1e-6, [], is_adaptive=True, held=(True, True))
    return usual._replace(**changes)


def weight(ours=(1, 0), theirs=(1, 0), module="fc", **changes):
    """A matrix that one step has moved."""
    usual = ComparedWeight(
        module, "weight", "call", "call", "a.py:2", [32, 32], True, 1e-6, START, step(), snapshot(ours, theirs)
    )
    return usual._replace(**changes)
