"""Decide which step and rank of one dump is compared with which of the other."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from msprobe_core.account import Doubt
from msprobe_core.compare.align.extent import Extent, account_for_the_rest, describe_places
from msprobe_core.compare.align.rounds import Round, find_rounds
from msprobe_core.compare.align.warm_up import warm_up_steps
from msprobe_core.dump.locations import Location, find_dumps
from msprobe_core.errors import MsprobeError
from msprobe_core.record.config import Selection

_RUNS = ("target", "golden run")
_SAME_DUMP = Doubt("same_dump", "the target and the golden run are the same dump", "give the two runs' own folders")


class Job(NamedTuple):
    target: Location
    golden: Location
    noise: Location | None
    reference: Location | None = None
    as_loaded: bool = True
    """Whether this is the first step of training, so that no optimizer has touched the weights."""
    whole: Round | None = None
    """For runs of different shape, all the dumps that are assembled. The others here are their first."""


class Plan(NamedTuple):
    jobs: list[Job]
    notes: list[str]
    doubts: list[Doubt]
    """Why even jobs that all agree would be no all-clear."""
    same_ranks: bool = True
    same_steps: bool = True
    """Whether both runs have the same ranks, and as many steps. If not, they may be of different shape."""


def plan(
    target: Path,
    golden: Path,
    noise: Path | None,
    steps: Selection,
    ranks: Selection,
    reference: Path | None = None,
) -> Plan:
    ours, theirs = find_dumps(target), find_dumps(golden)
    skipped = warm_up_steps(ours, theirs)
    notes = [
        f"left out, since it only warms up: {describe_places(places)} of the {name}"
        for name, places in zip(_RUNS, skipped)
        if places
    ]
    ours, theirs = ([one for one in found if one not in extra] for found, extra in zip((ours, theirs), skipped))
    goldens = _counterparts(ours, theirs, shift=ours[0].step - theirs[0].step if any(skipped) else 0)
    noises, references = (
        _companions(noise, "noise", golden, theirs),
        _companions(reference, "reference", golden, theirs),
    )
    jobs = [
        Job(
            one,
            other,
            noises.get(other),
            references.get(other),
            as_loaded=0 in (one.step, other.step) if any(skipped) else one.step == 0,
        )
        for one, other in goldens.items()
        if one.step in steps and one.rank in ranks
    ]
    if not jobs:
        unselected = ", of which --step and --rank select none" if goldens else ""
        raise MsprobeError(
            f"Nothing to compare: {target} has {describe_places(ours)}, and {golden} has {describe_places(theirs)}"
            f"{unselected}. Give two step or rank folders to compare those."
        )
    for name, path, found in (("noise", noise, noises), ("reference", reference, references)):
        if path is not None and (unmeasured := [job.golden for job in jobs if job.golden not in found]):
            notes.append(f"the {name} run lacks {describe_places(unmeasured)}, which got the usual tolerances")
    doubts = []
    if any(job.target.path.resolve() == job.golden.path.resolve() for job in jobs):
        doubts.append(_SAME_DUMP)
    extents = Extent("target", target, ours), Extent("golden run", golden, theirs)
    used = set(goldens.values())
    left = [place for place in ours if place not in goldens], [place for place in theirs if place not in used]
    left_notes, left_doubts = account_for_the_rest(extents, left, steps, ranks)
    notes, doubts = notes + left_notes, doubts + left_doubts
    chosen_ranks = [{one.rank for one in found if one.rank in ranks} for found in (ours, theirs)]
    same_ranks = len(ours) == len(theirs) == 1 or chosen_ranks[0] == chosen_ranks[1]
    return Plan(jobs, notes, doubts, same_ranks, len({one.step for one in ours}) == len({one.step for one in theirs}))


def plan_assembled(
    target: Path,
    golden: Path,
    noise: Path | None,
    steps: Selection,
    ranks: Selection,
    reference: Path | None = None,
) -> Plan:
    """For runs of different shape: a job for each round, whose assembled runs stand as rank 0."""
    ours, theirs, noises, references = (_chosen(path, steps, ranks) for path in (target, golden, noise, reference))
    rounds = find_rounds(ours, theirs)
    jobs = []
    for one in (one for one in rounds if one.target and one.golden):
        own = {place.step for place in one.golden}
        further = (tuple(place for place in run if place.step in own) for run in (noises, references))
        first, whole = replace(one.target[0], rank=0), Round(one.target, one.golden, *further)
        jobs.append(Job(first, one.golden[0], None, as_loaded=first.step == 0, whole=whole))
    extents = Extent("target", target, find_dumps(target)), Extent("golden run", golden, find_dumps(golden))
    # The runs' ranks do not correspond, so the first stands for each step.
    left = (
        [place for one in rounds if not one.golden for place in one.target if place.rank == ours[0].rank],
        [place for one in rounds if not one.target for place in one.golden if place.rank == theirs[0].rank],
    )
    return Plan(jobs, *account_for_the_rest(extents, left, steps, Selection()))


def _chosen(path: Path | None, steps: Selection, ranks: Selection) -> list[Location]:
    """A run's only step or rank is the one to compare, whichever of the other run's are selected."""
    found = [] if path is None else find_dumps(path)
    any_step, any_rank = len({one.step for one in found}) == 1, len({one.rank for one in found}) == 1
    return [one for one in found if (any_step or one.step in steps) and (any_rank or one.rank in ranks)]


def _companions(path: Path | None, name: str, golden: Path, theirs: list[Location]) -> dict[Location, Location]:
    """The dump of another run of the golden model, for each of the golden run's."""
    found = {} if path is None else _counterparts(theirs, find_dumps(path))
    if path is not None and not found:
        raise MsprobeError(
            f"{path} has none of the steps and ranks of {golden}. Record the {name} run as the golden one."
        )
    return found


def _counterparts(ours: list[Location], theirs: list[Location], shift: int = 0) -> dict[Location, Location]:
    """By step and rank. Where each side has just one step, or just one dump, the user has chosen them."""
    if len(ours) == len(theirs) == 1:
        return {ours[0]: theirs[0]}
    any_step = len({one.step for one in ours}) == len({one.step for one in theirs}) == 1
    by_place = {(None if any_step else one.step + shift, one.rank): one for one in theirs}
    pairs = ((one, by_place.get((None if any_step else one.step, one.rank))) for one in ours)
    return {one: other for one, other in pairs if other is not None}
