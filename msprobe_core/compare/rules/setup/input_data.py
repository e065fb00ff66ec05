"""The model is given other data."""

from msprobe_core.compare.locate.site import makers
from msprobe_core.compare.pair.run import INPUTS
from msprobe_core.compare.rules import values
from msprobe_core.compare.rules.case import Case, Reason, first_reason


def input_data(case: Case) -> Reason | None:
    value, leaf = case.value, case.value.leaf
    is_given = value.phase == "forward" and value.role == "passed" and value.scope is None and leaf.section in INPUTS
    if not is_given or any(makers(case.graph.pairing, value)):
        return None
    which = f" in {leaf.label}" if leaf.label not in (leaf.path, "input") else ""
    pattern = first_reason(values.RULES, case)
    detail = f": {pattern.message.replace('the value', 'it', 1)}" if pattern else ""
    return Reason(f"the input data differs{which}{detail}", pattern.evidence if pattern else {})
