"""A quantised layer has more error than its format explains, or the steps of an activation clip it."""

from msprobe_core.compare.rules.case import Case, Reason


def quantiser(case: Case) -> Reason | None:
    return case.quantiser_fault and Reason(case.quantiser_fault.message, {"fault": case.quantiser_fault.kind})
