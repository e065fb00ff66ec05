"""Account for the steps and ranks that were not compared: left out by the user, or missing."""

from pathlib import Path

from msprobe_core.account import Doubt
from msprobe_core.dump.locations import Location
from msprobe_core.dump.reader import read_dump
from msprobe_core.dump.unfinished import steps_to_record
from msprobe_core.errors import MsprobeError
from msprobe_core.record.config import Selection


class Extent:
    """The steps and ranks that were found at the path of one run."""

    def __init__(self, name: str, path: Path, found: list[Location], shift: int = 0) -> None:
        """`shift` makes the target's number of a step out of this run's."""
        self.name, self.shift, self._path, self._found = name, shift, path, found
        first = found[0].path
        self._is_one_dump = path in (first, first.parent)
        self._is_one_step = self._is_one_dump or path == first.parent.parent

    def unreached(self, chosen: Selection) -> list[Doubt]:
        """For a run that was killed, or still runs, before steps that it was to record and that are `chosen`."""
        lasts = {} if self._is_one_step else {place.rank: place for place in self._found}
        for last in lasts.values():
            steps = _selection(steps_to_record(last.path.parent), last)
            if steps.spans and (step := steps.first_shared(chosen, after=last.step)) is not None:
                message = (
                    f"the {self.name} was to record steps {steps}, but was killed or is still running before step"
                    f" {step}"
                )
                return [Doubt("unfinished_run", message, "record it again, or choose the steps with --step")]
        return []

    def lacks(self, places: list[Location], shift: int) -> list[Location]:
        """Those of the other run's `places` that neither this run's path nor its configuration leaves out.

        `shift` is the other run's.
        """
        if not places or self._is_one_dump:
            return []
        first = self._found[0]
        try:
            header = read_dump(first.path).header
        except MsprobeError:  # it is reported where it is compared
            return places
        steps, ranks = (_selection(text, first) for text in (header.steps, header.ranks))
        places = [place for place in places if place.rank in ranks]
        offset = shift - self.shift
        if self._is_one_step:
            own_ranks = {place.rank for place in self._found}
            is_only_step = len({place.step + offset for place in places} - {first.step}) <= 1
            return [
                place
                for place in places
                if place.step + offset == first.step or (is_only_step and place.rank not in own_ranks)
            ]
        return [place for place in places if place.step + offset in steps]


def _selection(text: str, place: Location) -> Selection:
    return Selection.parse([text] if text else [], f"The selection in {place.path.parent}")


def account_for_the_rest(
    runs: tuple[Extent, Extent], left: tuple[list[Location], list[Location]], steps: Selection, ranks: Selection
) -> tuple[list[str], list[Doubt]]:
    """Notes and doubts. `left` has the dumps of each run that have no partner; `steps` and `ranks` are the user's."""
    notes = []
    doubts = [doubt for run in runs for doubt in run.unreached(steps)]
    for run, other, places in zip(runs, reversed(runs), left):
        chosen = [place for place in places if place.step + run.shift in steps and place.rank in ranks]
        if missing := other.lacks(chosen, run.shift):
            message = f"only the {run.name} has {describe_places(missing)}"
            doubts.append(Doubt("missing_steps", message, "record the rest, or choose with --step and --rank"))
        elif places:
            notes.append(f"left out, since only the {run.name} has them: {describe_places(places)}")
    return notes, doubts


def describe_places(places: list[Location]) -> str:
    steps, ranks = {place.step for place in places}, {place.rank for place in places}
    return f"{_span('step', steps)} of {_span('rank', ranks)}"


def _span(noun: str, numbers: set[int]) -> str:
    ordered = sorted(numbers)
    if len(ordered) > 4:
        return f"{len(ordered)} {noun}s from {ordered[0]} to {ordered[-1]}"
    if len(ordered) > 1:
        return f"{noun}s {', '.join(map(str, ordered))}"
    return f"{noun} {ordered[0]}"
