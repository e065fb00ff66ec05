"""The runs compute the value with other ops."""

from msprobe_core.compare.locate.site import telling
from msprobe_core.compare.rules.case import Case, Reason, named
from msprobe_core.dump.records import Call
from msprobe_core.dump.stacks import source_lines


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
    if (missing := case.site.missing) is not None:
        line = source_lines(missing.stack).get(missing.source)
        where = f", in {named(missing)}" if missing.kind == "module" else ""
        return Reason(f"only the golden run computes {other_names}{where}{f': `{line}`' if line else ''}", evidence)
    if not theirs:
        return Reason(f"only this run computes {names}", evidence)
    if not ours:
        return Reason(f"only the golden run computes {other_names}", evidence)
    which = ", and their gradients differ" if case.value.phase == "backward" else ""
    return Reason(f"it computes {names} where the golden run computes {other_names}{which}", evidence)


def _listed(calls: list[Call]) -> str:
    names = list(dict.fromkeys(named(call) if call.kind == "api" else call.op for call in calls))
    return ", ".join(names[:6]) + (" and more" if len(names) > 6 else "")
