"""Find the steps with which only one run begins: a warm-up, or a step in which nothing ran."""

from contextlib import suppress

from msprobe_core.compare.pair.run import INPUTS
from msprobe_core.compare.pair.similarity import agree
from msprobe_core.dump.locations import Location
from msprobe_core.dump.reader import read_dump
from msprobe_core.dump.records import Leaf
from msprobe_core.errors import MsprobeError

_MOST_STEPS = 3  # of warming up
_Start = tuple[bool, list[Leaf]]
"""Whether a step has gradients, and the tensors that it begins with."""


def warm_up_steps(ours: list[Location], theirs: list[Location]) -> tuple[list[Location], list[Location]]:
    """The dumps to leave out of each run, so that the rest begins as the other run does."""
    firsts = [[one for one in found if one.rank == found[0].rank] for found in (ours, theirs)]
    if ours[0].step != theirs[0].step or (len(firsts[0]) == len(firsts[1]) and _grow_alike(*firsts)):
        return [], []
    with suppress(MsprobeError):  # a damaged dump is reported where it is compared
        starts = [_start(steps[0]) for steps in firsts]
        for which in () if _alike(*starts) else (0, 1):
            for later in firsts[which][1 : 1 + _MOST_STEPS]:
                if _alike(_start(later), starts[1 - which]):
                    extra = [one for one in (ours, theirs)[which] if one.step < later.step]
                    return (extra, []) if which == 0 else ([], extra)
    return [], []


def _grow_alike(*runs: list[Location]) -> bool:
    """Whether the first step is as long, beside the second, in one run as in the other. This spares reading them."""
    sizes = [[one.path.stat().st_size if one.path.is_file() else 1 for one in steps[:2]] for steps in runs]
    ours, theirs = (pair[0] / (pair[-1] or 1) for pair in sizes)
    return abs(ours - theirs) <= 0.25 * max(ours, theirs)


def _start(location: Location) -> _Start:
    calls = read_dump(location.path).calls
    outermost = (call for call in calls if call.parent is None and call.kind == "module" and call.tensors(*INPUTS))
    first = next(outermost, None) or next((call for call in calls if call.tensors(*INPUTS)), None)
    return any(call.is_backward for call in calls), first.tensors(*INPUTS)[:1] if first else []


def _alike(ours: _Start, theirs: _Start) -> bool:
    return ours[0] == theirs[0] and len(ours[1]) == len(theirs[1]) == 1 and agree(ours[1][0], theirs[1][0])
