"""A plugin's comparator objects to the call."""

from msprobe_core.compare.comparators import SettingDifference
from msprobe_core.compare.rules.case import Case, Reason


def objection(case: Case) -> Reason | None:
    found = [item for item in case.objections.get(case.site.call, ()) if not isinstance(item, SettingDifference)]
    messages = [item.message for item in found if item.decisive]
    return Reason("; ".join(messages)) if messages else None
