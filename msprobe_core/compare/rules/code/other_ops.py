"""The runs compute the value with other ops."""

from msprobe_core.compare.blame.site import innermost_around, telling
from msprobe_core.compare.rules.case import Case, Reason, named
from msprobe_core.dump.records import Call


def other_ops(case: Case) -> Reason | None:
    pairing, (ours, theirs) = case.graph.pairing, case.unpaired
    ours, theirs = (
        telling(pairing.target, ours, pairing.golden, theirs),
        telling(pairing.golden, theirs, pairing.target, ours),
    )
    names, other_names = _listed(ours), _listed(theirs)
    if set(map(pairing.target.op, ours)) == set(map(pairing.golden.op, theirs)):
        return Reason(f"both runs compute {names} here, with other arguments or in another order") if ours else None
    evidence = {"ops": [[call.name for call in calls[:8]] for calls in (ours, theirs)]}
    if ours and theirs:
        which = ", and their gradients differ" * (case.value.phase == "backward")
        return Reason(f"it computes {names} where the golden run computes {other_names}{which}", evidence)
    if ours:
        return Reason(f"only this run computes {names}", evidence)
    skipped = innermost_around(theirs)
    where = f", in {named(skipped)}" if skipped and skipped not in pairing.reverse else ""
    return Reason(f"only the golden run computes {other_names}{where}", evidence)


def _listed(calls: list[Call]) -> str:
    names = list(dict.fromkeys(named(call) if call.kind == "api" else call.op for call in calls))
    return ", ".join(names[:6]) + (" and more" if len(names) > 6 else "")
