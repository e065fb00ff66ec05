"""Group the dumps of two runs of different shape into rounds: all ranks, over the steps that share their weights."""

import mmap
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from msprobe_core.dump.locations import Location

Places = tuple[Location, ...]

_UPDATE = b'"Optimizer.'


class Round(NamedTuple):
    target: Places
    golden: Places
    """Empty if the golden run ends before this round; likewise `target`."""
    noise: Places = ()
    reference: Places = ()


def find_rounds(target: list[Location], golden: list[Location], shift: int = 0) -> list[Round]:
    """Step by step; or, where one run has a step for each call or micro-batch, update by update.

    `shift` makes the target's number of a step out of the golden run's.
    """
    ours, theirs = _by_step(target), {step + shift: ranks for step, ranks in _by_step(golden).items()}
    if ours.keys() != theirs.keys():
        steps = len(ours) + len(theirs)
        ours, theirs = _by_update(ours), _by_update(theirs)
        if len(ours) + len(theirs) < steps or not ours.keys() & theirs.keys():
            ours, theirs = dict(enumerate(ours.values())), dict(enumerate(theirs.values()))
    return [Round(ours.get(key, ()), theirs.get(key, ())) for key in sorted(ours.keys() | theirs.keys())]


def _by_step(run: list[Location]) -> dict[int, Places]:
    return {step: tuple(ranks) for step, ranks in groupby(run, lambda place: place.step)}


def _by_update(steps: dict[int, Places]) -> dict[int, Places]:
    rounds: dict[int, Places] = {}
    first = None
    for step, ranks in steps.items():
        first = step if first is None else first
        rounds[first] = rounds.get(first, ()) + ranks
        if _has_update(ranks[0].path):
            first = None
    return rounds


def _has_update(path: Path) -> bool:
    """By a search for the record's name, since only the workers parse dumps."""
    with suppress(OSError, ValueError), path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ).rfind(_UPDATE) >= 0
    return False
