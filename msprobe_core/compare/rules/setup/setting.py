"""An argument of the call differs, or a setting of its module that reaches the call."""

from msprobe_core.compare.comparators import SettingDifference
from msprobe_core.compare.rules.case import Case, Reason, named
from msprobe_core.dump.records import Call

_OF_GRADIENTS = ("padding_idx",)  # settings that only the backward pass reads, where None means off


def setting(case: Case) -> Reason | None:
    call = case.site.call
    own, around = _differences(case, call), _differences(case, call.parent) if call.kind == "api" else []
    if case.value.phase == "backward" and (case.value.role == "passed" or case.value.inherited):
        return None  # the forward results agreed
    found = [difference for difference in own if difference.decisive]
    if not found and (case.value.role == "output" or not case.graph.pairing.target.sees_every_op):
        found = [
            difference
            for difference in own
            if _is_argument(case, difference) or (difference.is_numeric and case.value.role != "output")
        ][:2]
    # Users know a constant by the name under which its module keeps it.
    found = [next((kept for kept in around if kept.values == difference.values), difference) for difference in found]
    evidence = {difference.name: list(difference.values) for difference in found}
    message = "; ".join(dict.fromkeys(difference.message for difference in found))
    return Reason(message.replace("the constant", f"the constant in {named(call)}"), evidence) if found else None


def hints(case: Case) -> list[str]:
    """What else differs between the two calls, or the modules around them. It may or may not matter."""
    call = case.site.call
    if case.value.phase == "backward" and (case.value.role == "passed" or case.value.inherited):
        return []
    found = case.objections.get(call, []) + (
        case.objections.get(call.parent, []) if call.kind == "api" and call.parent else []
    )
    return [
        difference.message for difference in sorted(found, key=lambda difference: getattr(difference, "is_weak", False))
    ][:2]


def _is_argument(case: Case, difference: SettingDifference) -> bool:
    """Whether it is given to the call that made the value, and is more than another way to say a default."""
    is_mode_of_op = difference.name == "training" and case.site.call.kind == "api"
    shapes_gradient = difference.name in _OF_GRADIENTS and case.value.phase == "backward"
    return case.value.role == "output" and (is_mode_of_op or shapes_gradient or not difference.is_weak)


def _differences(case: Case, call: Call | None) -> list[SettingDifference]:
    found = case.objections.get(call, []) if call else []
    return [difference for difference in found if isinstance(difference, SettingDifference)]
