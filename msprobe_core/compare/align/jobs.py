"""Decide which step and rank of one dump is compared with which of the other."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from msprobe_core.account import Doubt
from msprobe_core.compare.align.beginning import Beginning, after_warm_up, where_resumed
from msprobe_core.compare.align.extent import Extent, account_for_the_rest, describe_places
from msprobe_core.compare.align.rounds import Round, find_rounds
from msprobe_core.dump.locations import Location, find_dumps
from msprobe_core.errors import MsprobeError
from msprobe_core.record.config import Selection

_SAME_DUMP = Doubt("same_dump", "the target and the golden run are the same dump", "give the two runs' own folders")


class Job(NamedTuple):
    target: Location
    golden: Location
    noise: Location | None
    reference: Location | None = None
    as_loaded: bool = True
    """Whether the weights cannot have drifted apart: in the first step of training, or the first after a resume."""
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
    found = find_dumps(target), find_dumps(golden)
    ours, theirs, notes, shift, loaded_step = where_resumed(*found) or after_warm_up(*found)
    goldens = _counterparts(ours, theirs, shift)
    noises, references = (
        _companions(noise, "noise", golden, theirs),
        _companions(reference, "reference", golden, theirs),
    )
    jobs = [
        Job(place, other, noises.get(other), references.get(other), as_loaded=place.step == loaded_step)
        for place, other in goldens.items()
        if place.step in steps and place.rank in ranks
    ]
    if not jobs:
        unselected = ", of which --step and --rank select none" if goldens else ""
        raise MsprobeError(
            f"Nothing to compare: {target} has {describe_places(ours)}, and {golden} has {describe_places(theirs)}"
            f"{unselected}. Give two step or rank folders to compare those."
        )
    for name, path, partners in (("noise", noise, noises), ("reference", reference, references)):
        if path is not None and (unmeasured := [job.golden for job in jobs if job.golden not in partners]):
            notes.append(f"the {name} run lacks {describe_places(unmeasured)}, which got the usual tolerances")
    doubts = []
    if any(job.target.path.resolve() == job.golden.path.resolve() for job in jobs):
        doubts.append(_SAME_DUMP)
    extents = Extent("target", target, ours), Extent("golden run", golden, theirs, shift)
    used = set(goldens.values())
    left = [place for place in ours if place not in goldens], [place for place in theirs if place not in used]
    left_notes, left_doubts = account_for_the_rest(extents, left, steps, ranks)
    notes, doubts = notes + left_notes, doubts + left_doubts
    chosen_ranks = [{place.rank for place in found if place.rank in ranks} for found in (ours, theirs)]
    same_ranks = len(ours) == len(theirs) == 1 or chosen_ranks[0] == chosen_ranks[1]
    return Plan(
        jobs, notes, doubts, same_ranks, len({place.step for place in ours}) == len({place.step for place in theirs})
    )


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
    resumed = where_resumed(ours, theirs) if ours and theirs else None
    ours, theirs, notes, shift, loaded_step = resumed or Beginning(ours, theirs, [])
    rounds = find_rounds(ours, theirs, shift)
    jobs = []
    for whole in rounds:
        if whole.target and whole.golden:
            own = {place.step for place in whole.golden}
            further = (tuple(place for place in run if place.step in own) for run in (noises, references))
            first, places = replace(whole.target[0], rank=0), Round(whole.target, whole.golden, *further)
            jobs.append(Job(first, whole.golden[0], None, as_loaded=first.step == loaded_step, whole=places))
    extents = Extent("target", target, find_dumps(target)), Extent("golden run", golden, find_dumps(golden), shift)
    # The runs' ranks do not correspond, so the first stands for each step.
    left = (
        [place for whole in rounds if not whole.golden for place in whole.target if place.rank == ours[0].rank],
        [place for whole in rounds if not whole.target for place in whole.golden if place.rank == theirs[0].rank],
    )
    left_notes, doubts = account_for_the_rest(extents, left, steps, Selection())
    return Plan(jobs, notes + left_notes, doubts)


def _chosen(path: Path | None, steps: Selection, ranks: Selection) -> list[Location]:
    """A run's only step or rank is the one to compare, whichever of the other run's are selected."""
    found = [] if path is None else find_dumps(path)
    any_step, any_rank = len({place.step for place in found}) == 1, len({place.rank for place in found}) == 1
    return [place for place in found if (any_step or place.step in steps) and (any_rank or place.rank in ranks)]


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
    any_step = len({place.step for place in ours}) == len({place.step for place in theirs}) == 1
    by_place = {(None if any_step else place.step + shift, place.rank): place for place in theirs}
    pairs = ((place, by_place.get((None if any_step else place.step, place.rank))) for place in ours)
    return {place: other for place, other in pairs if other is not None}
