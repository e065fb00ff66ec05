"""The runs reach the value through other lines of code."""

from msprobe_core.compare.locate.site import telling
from msprobe_core.compare.pair.estimate import estimate
from msprobe_core.compare.pair.run import INPUTS, value_of
from msprobe_core.compare.rules.case import Case, Reason, named
from msprobe_core.compare.rules.code.lines import one_sided_lines


def other_ops(case: Case) -> Reason | None:
    pairing, (ours, theirs) = case.graph.pairing, case.unpaired
    ours, theirs = (
        telling(pairing.target, ours, pairing.golden, theirs),
        telling(pairing.golden, theirs, pairing.target, ours),
    )
    if not (ours or theirs):
        return None
    evidence: dict[str, object] = {"ops": [[call.name for call in calls[:8]] for calls in (ours, theirs)]}
    lines, missing = one_sided_lines(ours, theirs), case.site.missing
    if set(map(pairing.target.op, ours)) == set(map(pairing.golden.op, theirs)):
        lines += ", with other arguments or in another order"
    elif missing is not None and missing.kind == "module":
        lines = f"{one_sided_lines([], [missing])}, which calls {named(missing)}"
    elif missing is not None:
        lines = one_sided_lines([], [call for call in theirs if call.source == missing.source] or [missing])
    if (stored := _stored_error(case)) and stored > case.noise:
        evidence["stored_error"] = stored
    return Reason(lines + _proof(case, stored), evidence)


def _proof(case: Case, stored: float | None) -> str:
    """What the nearest compared values on both sides of those lines show. Nothing if they could not be measured."""
    value = case.value
    before = list(value.operands(value.gap()))
    if not before or value.difference.relation or any(own.is_hidden for own in before):
        return ""
    outcome = f"{case.what} then differs by {value.error:.1e}"
    if stored is None:
        return f"; not every tensor that goes in could be compared, and {outcome}"
    if stored > case.noise:
        return f"; a stored tensor that goes in differs by {stored:.1e}, and {outcome}"
    error = max(own.error for own in before)
    given = "the gradients" if value.phase == "backward" else "the values"
    going_in = f"differ by {error:.1e}" if error else "are equal"
    return f"; {given} that go in {going_in}, and {outcome}"


def _stored_error(case: Case) -> float | None:
    """Of the tensors that those lines read and no call made, such as a table. None if they have no partners."""
    if case.value.phase != "forward":
        return 0.0
    ours, theirs = (
        [leaf for call in calls for leaf in call.tensors(*INPUTS) if value_of(leaf) not in known and leaf.size > 1]
        for calls, known in zip(case.unpaired, case.graph.values)
    )
    if [leaf.shape for leaf in ours] != [leaf.shape for leaf in theirs]:
        return None
    return max((estimate(leaf, other).error for leaf, other in zip(ours, theirs)), default=0.0)
