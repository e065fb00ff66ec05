"""Decide which step and rank of one dump is compared with which of the other."""

from collections.abc import Container
from pathlib import Path
from typing import NamedTuple

from msprobe_core.dump.locations import Location, find_dumps
from msprobe_core.errors import MsprobeError


class Job(NamedTuple):
    target: Location
    golden: Location
    noise: Location | None


def plan(
    target: Path, golden: Path, noise: Path | None, steps: Container[int], ranks: Container[int]
) -> tuple[list[Job], list[str]]:
    """The pairs of dumps to compare, and a note for whatever only one side has."""
    ours, theirs = find_dumps(target), find_dumps(golden)
    goldens = _counterparts(ours, theirs)
    noises = {} if noise is None else _counterparts(theirs, find_dumps(noise))
    if noise is not None and not noises:
        raise MsprobeError(
            f"{noise} has none of the steps and ranks of {golden}. Record the noise run as the golden one."
        )
    jobs = [
        Job(one, other, noises.get(other)) for one, other in goldens.items() if one.step in steps and one.rank in ranks
    ]
    if not jobs:
        unselected = ", of which --step and --rank select none" if goldens else ""
        raise MsprobeError(
            f"Nothing to compare: {target} has {_extent(ours)}, and {golden} has {_extent(theirs)}{unselected}."
            " Give two step or rank folders to compare those."
        )
    used = set(goldens.values())
    left = (
        ("target", [one for one in ours if one not in goldens]),
        ("golden", [one for one in theirs if one not in used]),
    )
    unmeasured = [job.golden for job in jobs if noise is not None and job.noise is None]
    notes = [f"the noise run lacks {_extent(unmeasured)}, which got the usual tolerances"] if unmeasured else []
    return jobs, notes + [
        f"left out, since only the {name} run has them: {_extent(places)}" for name, places in left if places
    ]


def _counterparts(ours: list[Location], theirs: list[Location]) -> dict[Location, Location]:
    """By step and rank. Where each side has just one step, or just one dump, the user has chosen them."""
    if len(ours) == len(theirs) == 1:
        return {ours[0]: theirs[0]}
    any_step = len({one.step for one in ours}) == len({one.step for one in theirs}) == 1
    by_place = {(None if any_step else one.step, one.rank): one for one in theirs}
    pairs = ((one, by_place.get((None if any_step else one.step, one.rank))) for one in ours)
    return {one: other for one, other in pairs if other is not None}


def _extent(places: list[Location]) -> str:
    return f"{_span('step', {one.step for one in places})} of {_span('rank', {one.rank for one in places})}"


def _span(noun: str, numbers: set[int]) -> str:
    ordered = sorted(numbers)
    if len(ordered) > 4:
        return f"{len(ordered)} {noun}s from {ordered[0]} to {ordered[-1]}"
    return f"{noun}{'s' * (len(ordered) > 1)} {', '.join(map(str, ordered))}"
