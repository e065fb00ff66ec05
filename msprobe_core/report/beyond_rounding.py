"""Which differences of one step are more than rounding, and which causes they follow from."""

from msprobe_core.compare.combine.diagnosis import Diagnosis
from msprobe_core.compare.graph.nodes import Node, Observation


def beyond_rounding(diagnosis: Diagnosis) -> tuple[float, set[Node]]:
    """The error that rounding alone reaches in this step, and all that is computed from a real difference."""
    values, rounding = diagnosis.observations, diagnosis.rounding
    pending: list[Node] = [finding.value for finding, _ in diagnosis.findings if finding.value.error > rounding]
    pending += [value for value in values if value.error > rounding and (value.is_tie or value.role == "state")]
    reached = set(pending)
    while pending:
        for node in pending.pop().downstream:
            if node not in reached:
                reached.add(node)
                pending.append(node)
    healthy = max((value.drift for value in values if value not in reached), default=0.0)
    return rounding and max(rounding, healthy), reached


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
