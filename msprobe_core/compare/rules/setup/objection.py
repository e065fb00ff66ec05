"""A plugin's comparator objects to the call."""

from msprobe_core.compare.comparators import SettingDifference
from msprobe_core.compare.rules.case import Case, Reason


def objection(case: Case) -> Reason | None:
    found = [one for one in case.objections.get(case.site.call, ()) if not isinstance(one, SettingDifference)]
    messages = [one.message for one in found if one.decisive]
    return Reason("; ".join(messages)) if messages else None
