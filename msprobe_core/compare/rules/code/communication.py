"""A collective gives another result."""

from msprobe_core.compare.pair.run import is_collective
from msprobe_core.compare.rules.case import Case, Reason


def communication(case: Case) -> Reason | None:
    if case.value.role != "output" or not is_collective(case.site.call):
        return None
    return Reason("the communication gives another result from the same contributions")
