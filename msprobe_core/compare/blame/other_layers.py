"""A difference that is undone in one layer is no evidence in the others."""

from collections import defaultdict
from collections.abc import Hashable
from functools import cached_property

from msprobe_core.compare.blame.conventions import is_written_differently, place_of
from msprobe_core.compare.blame.trail import Question, Tracker
from msprobe_core.compare.graph.nodes import Observation

_MOST_LAYERS = 4  # that are asked about one difference


class OtherLayers:
    def __init__(self, tracker: Tracker) -> None:
        self._tracker = tracker
        self._agreeing: dict[Hashable, frozenset[Hashable]] = {}

    def where_undone(self, value: Observation) -> frozenset[Hashable]:
        """The places at which the same difference is gone in another layer, or is only one of order."""
        place, tracker = place_of(value), self._tracker
        if place not in self._agreeing:
            agreeing: list[Observation] = []
            for other in self._suspects.get(place, [])[:_MOST_LAYERS]:
                trail = tracker.follow(Question(other, other.tolerated))
                if trail.undone_in and not trail.lasts:
                    reordered = filter(tracker.is_convention, {way.last for way in trail.ways.values()})
                    agreeing += [*trail.undone_in, *reordered]
            self._agreeing[place] = frozenset(map(place_of, agreeing))
        if place in self._agreeing[place] and not tracker.is_convention(value):
            return frozenset()  # other layers differ here only in order, and this one differs in more
        return self._agreeing[place]

    @cached_property
    def _suspects(self) -> dict[Hashable, list[Observation]]:
        found, tracker = defaultdict(list), self._tracker
        for value in tracker.graph.observations:
            is_suspect = value.is_suspect or value.is_tie
            if is_suspect and (is_written_differently(tracker.graph, value) or tracker.is_convention(value)):
                found[place_of(value)].append(value)
        return found
