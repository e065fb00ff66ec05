"""Find the steps with which two dumps begin together: after one run's warm-up, or where one was resumed."""

import math
from collections import Counter
from collections.abc import Hashable, Sequence
from functools import cache
from typing import NamedTuple

from msprobe_core.compare.align.extent import describe_places
from msprobe_core.compare.align.steps import RecordedSteps, StepContent, match_steps
from msprobe_core.compare.align.warm_up import first_input, warm_up_steps
from msprobe_core.compare.pair.run import content_of
from msprobe_core.dump.locations import Location
from msprobe_core.dump.reader import read_dump
from msprobe_core.dump.records import Dump, Leaf
from msprobe_core.errors import MsprobeError

_RUNS = ("target", "golden run")


class Beginning(NamedTuple):
    ours: list[Location]
    theirs: list[Location]
    """The dumps of each run from there on."""
    notes: list[str]
    shift: int = 0
    """What makes the target's number of a step out of the golden run's."""
    loaded_step: int | None = 0
    """The target's step in which the weights must agree to their storage's precision, if there is one."""


def after_warm_up(ours: list[Location], theirs: list[Location]) -> Beginning:
    skipped = warm_up_steps(ours, theirs)
    if not any(skipped):
        return Beginning(ours, theirs, [])
    ours, theirs = ([place for place in run if place not in extra] for run, extra in zip((ours, theirs), skipped))
    step, other = ours[0].step, theirs[0].step
    notes = _left_out("it only warms up", skipped)
    return Beginning(ours, theirs, notes, step - other, step if 0 in (step, other) else None)


def where_resumed(ours: list[Location], theirs: list[Location]) -> Beginning | None:
    """None if the weights show no such place. Where each run has just one step, the user has chosen them."""
    runs = _recorded_steps(ours), _recorded_steps(theirs)
    match = match_steps(*runs) if any(len(run.numbers) > 1 for run in runs) else None
    if match is None:
        return None
    firsts = (ours, match.ours), (theirs, match.theirs)
    notes = _left_out("the other run begins later", [[at for at in run if at.step < first] for run, first in firsts])
    if match.shift:
        notes.insert(0, f"by its weights, step {match.ours} of the target is step {match.theirs} of the golden run")
    ours, theirs = ([place for place in run if place.step >= first] for run, first in firsts)
    return Beginning(ours, theirs, notes, match.shift, match.ours if match.has_same_weights else None)


def _left_out(why: str, skipped: Sequence[list[Location]]) -> list[str]:
    return [
        f"left out, since {why}: {describe_places(places)} of the {name}"
        for name, places in zip(_RUNS, skipped)
        if places
    ]


def _recorded_steps(run: list[Location]) -> RecordedSteps:
    """The first rank stands for all."""
    places = {place.step: place for place in run if place.rank == run[0].rank}

    @cache
    def content(step: int) -> StepContent:
        try:
            dump = read_dump(places[step].path)
        except MsprobeError:  # a damaged dump is reported where it is compared
            return StepContent({})
        batch = first_input(dump)
        return StepContent(_trained_weights(dump), batch and content_of(batch))

    return RecordedSteps(list(places), content)


def _trained_weights(dump: Dump) -> dict[Hashable, list[float]]:
    """Each is known by its size and its turn, and described by statistics, so that names and layouts may differ."""
    if not any(call.is_backward or call.kind == "optimizer" for call in dump.calls):
        return {}
    first_uses: dict[tuple[str, str], Leaf] = {}
    for call in dump.calls:
        if call.kind == "module" and not call.is_backward:
            for leaf in call.tensors("parameters"):
                first_uses.setdefault((call.module, leaf.label), leaf)
    weights: dict[Hashable, list[float]] = {}
    turns: Counter[int] = Counter()
    for leaf in first_uses.values():
        if leaf.requires_grad is not False:
            turns[leaf.size] += 1
            weights[leaf.size, turns[leaf.size]] = _statistics(leaf)
    return weights


def _statistics(leaf: Leaf) -> list[float]:
    high, low, mean, norm = (number if number and math.isfinite(number) else 0.0 for number in leaf.statistics)
    return [high, low, mean, norm / math.sqrt(leaf.size or 1)]
