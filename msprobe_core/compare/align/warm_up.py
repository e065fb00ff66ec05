"""Find the steps with which only one run begins: a warm-up, or a step in which nothing ran."""

from contextlib import suppress

from msprobe_core.compare.pair.run import INPUTS
from msprobe_core.compare.pair.similarity import agree
from msprobe_core.dump.locations import Location
from msprobe_core.dump.reader import read_dump
from msprobe_core.dump.records import Dump, Leaf
from msprobe_core.errors import MsprobeError

_MOST_STEPS = 3  # of warming up
_SAME_GROWTH = 0.25  # two ratios of file sizes that are this near count as equal
_Start = tuple[bool, Leaf | None]
"""Whether a step has gradients, and the tensor that it begins with."""


def warm_up_steps(ours: list[Location], theirs: list[Location]) -> tuple[list[Location], list[Location]]:
    """The dumps to leave out of each run, so that the rest begins as the other run does."""
    firsts = [[place for place in found if place.rank == found[0].rank] for found in (ours, theirs)]
    if ours[0].step != theirs[0].step or (len(firsts[0]) == len(firsts[1]) and _grow_alike(*firsts)):
        return [], []
    with suppress(MsprobeError):  # a damaged dump is reported where it is compared
        starts = [_start(steps[0]) for steps in firsts]
        if _alike(*starts):
            return [], []
        for which in (0, 1):
            for later in firsts[which][1 : 1 + _MOST_STEPS]:
                if _alike(_start(later), starts[1 - which]):
                    extra = [place for place in (ours, theirs)[which] if place.step < later.step]
                    return (extra, []) if which == 0 else ([], extra)
    return [], []


def _grow_alike(*runs: list[Location]) -> bool:
    """Whether the first step is as long, beside the second, in one run as in the other. This spares reading them."""
    sizes = [[place.path.stat().st_size if place.path.is_file() else 1 for place in steps[:2]] for steps in runs]
    ours, theirs = (pair[0] / (pair[-1] or 1) for pair in sizes)
    return abs(ours - theirs) <= _SAME_GROWTH * max(ours, theirs)


def first_input(dump: Dump) -> Leaf | None:
    """The first tensor that the model is given."""
    given = [call for call in dump.calls if call.tensors(*INPUTS)]
    first = next((call for call in given if call.parent is None and call.kind == "module"), next(iter(given), None))
    return first.tensors(*INPUTS)[0] if first else None


def _start(location: Location) -> _Start:
    dump = read_dump(location.path)
    return any(call.is_backward for call in dump.calls), first_input(dump)


def _alike(ours: _Start, theirs: _Start) -> bool:
    return ours[0] == theirs[0] and ours[1] is not None and theirs[1] is not None and agree(ours[1], theirs[1])
