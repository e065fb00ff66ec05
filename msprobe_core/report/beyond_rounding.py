"""Which differences of one step are more than rounding, and which causes they follow from."""

from array import array
from collections.abc import Sequence
from itertools import count, repeat

import numpy as np

from msprobe_core.compare.combine.diagnosis import Diagnosis
from msprobe_core.compare.graph.nodes import Node, Observation
from msprobe_core.dump.records import Call


class ObservedColumns:
    """What both the table and the page show of a diagnosis's observations, by their place in it."""

    def __init__(self, diagnosis: Diagnosis) -> None:
        self.diagnosis = diagnosis
        values, dump = diagnosis.observations, diagnosis.target
        self.errors = np.array([value.error for value in values], np.float64)
        self.are_downstream = list(map(_downstream(diagnosis).__contains__, values))
        """Whether it is computed from a real difference."""
        drifts = [value.drift for value, is_downstream in zip(values, self.are_downstream) if not is_downstream]
        self.rounding = diagnosis.rounding and max(diagnosis.rounding, max(drifts, default=0.0))
        """The error that rounding alone reaches in this step."""
        places: dict[Node | None, int] = dict(zip(values, count()))

        def places_in(calls: list[Call]) -> Sequence[int]:
            tensors = (leaf for call in calls for leaf in call.leaves if leaf.is_tensor)
            return array("i", map(places.get, map(diagnosis.graph.at.get, tensors), repeat(-1)))

        self.finding_places = [places[finding.value] for finding, _ in diagnosis.findings]
        self.tensor_places = places_in(dump.calls)
        """For each tensor of the target's calls, the place of its observation; -1 if it has none."""
        self.listed_places = self.tensor_places if dump.listed == dump.calls else places_in(dump.listed)
        """The same for the calls that tables show."""


def _downstream(diagnosis: Diagnosis) -> set[Node]:
    values, rounding = diagnosis.observations, diagnosis.rounding
    pending: list[Node] = [finding.value for finding, _ in diagnosis.findings if finding.value.error > rounding]
    pending += [value for value in values if (value.is_tie or value.role == "state") and value.error > rounding]
    reached = set(pending)
    while pending:
        for node in pending.pop().downstream:
            if node not in reached:
                reached.add(node)
                pending.append(node)
    return reached


def origins(diagnosis: Diagnosis) -> dict[Node, frozenset[int]]:
    """For each value, the findings that its error can come from, by their place in `diagnosis.findings`.

    A value that is within rounding hands nothing on.
    """
    found: dict[Node, frozenset[int]] = {}
    own: dict[Node, frozenset[int]] = {
        finding.value: frozenset([at]) for at, (finding, _) in enumerate(diagnosis.findings)
    }
    if not own:
        return found
    rounding = diagnosis.rounding
    for node in diagnosis.graph.nodes:
        if type(node) is Observation and node.error <= rounding and not node.is_hidden:
            continue
        sources = own.get(node)
        for up in node.upstream:
            if (more := found.get(up)) is not None and more is not sources:
                sources = more if sources is None or sources <= more else sources | more
        if sources is not None:
            found[node] = sources
    return found
