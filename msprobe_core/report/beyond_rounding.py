"""Which differences of one step are more than rounding."""

from msprobe_core.compare.combine.diagnosis import Diagnosis
from msprobe_core.compare.graph.nodes import Node


def rounding_and_downstream(diagnosis: Diagnosis) -> tuple[float, set[Node]]:
    """The error that rounding alone reaches in this step, and all that is computed from a real difference."""
    tolerance, observations = diagnosis.tolerance, diagnosis.observations
    base = 0.0 if tolerance.exact else tolerance.base
    pending: list[Node] = [finding.seen for finding, _ in diagnosis.findings if finding.seen.error > base]
    pending += [
        observed
        for observed in observations
        if observed.error > base and (observed.excused or observed.role == "state")
    ]
    reached = set(pending)
    while pending:
        for node in pending.pop().downstream:
            if node not in reached:
                reached.add(node)
                pending.append(node)
    healthy = max((observed.background for observed in observations if observed not in reached), default=0.0)
    return (0.0 if tolerance.exact else max(base, healthy)), reached
