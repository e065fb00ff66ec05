"""The difference arises in a module's own code, between the calls that were recorded."""

from msprobe_core.compare.rules.case import Case, Reason, named


def own_code(case: Case) -> Reason | None:
    value = case.value
    if value.role != "passed" or value.scope is None or not value.leaf.is_tensor:
        return None
    if value.scope is not value.call:
        where = f"{'after the call of' if value.phase == 'backward' else 'before it calls'} {named(value.call)}"
    elif value.phase == "backward":
        where = "on the way to its input"
    else:
        where = "on the way to its output"
    return Reason(f"the difference arises in its own code, {where}")
