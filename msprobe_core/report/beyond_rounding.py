"""Which differences of one step are more than rounding."""

from msprobe_core.compare.combine.diagnosis import Diagnosis
from msprobe_core.compare.graph.nodes import Node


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
