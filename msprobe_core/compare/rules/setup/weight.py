"""A parameter or buffer differs by more than its storage explains."""

from msprobe_core.compare.measure import patterns
from msprobe_core.compare.pair.projections import Projections
from msprobe_core.compare.pair.similarity import agree
from msprobe_core.compare.rules import values
from msprobe_core.compare.rules.case import Case, Reason, first_reason
from msprobe_core.dump.records import Call


def weight(case: Case) -> Reason | None:
    value, target, golden = case.value, case.value.target, case.value.golden
    if value.role not in ("weight", "state") or target is None or golden is None:
        return None
    if target.size != golden.size and (reason := _taken_together(case, target.call, golden.call)):
        return reason
    if target.statistics[0] != target.statistics[1] and not agree(target, golden):
        others = (leaf for call in case.graph.pairing.golden.calls for leaf in call.tensors("parameters"))
        for other in others:
            if other.fingerprint and other.shape == target.shape and agree(target, other):
                name = f"{other.call.module}.{other.label}".lstrip(".")
                return Reason(f"{case.what} holds the values of the golden run's {name}", {"golden_weight": name})
    if dtype := patterns.stored_in(target, golden, value.error):
        return Reason(
            f"{case.what} is the golden one rounded to {dtype}, as by a checkpoint in that dtype", {"dtype": dtype}
        )
    return first_reason(values.RULES, case) or Reason(f"{case.what} differs from the golden one by {value.error:.1e}")


def _taken_together(case: Case, call: Call, other: Call) -> Reason | None:
    """A fused projection and one of its parts differ in shape, but that is not the fault."""
    ours, theirs = map(Projections, case.graph.pairing.sides)
    found = ours.regrouping(call, other, theirs)
    if found is None or (difference := found.other_norms()) is None:
        return None
    name, *norms = difference
    here, there = (", ".join(own.module.rpartition(".")[2] or own.name for own in calls) for calls in found)
    return Reason(
        f"taken together, the {name} have a norm of {norms[0]:.4g} here ({here}) and {norms[1]:.4g} in the golden run"
        f" ({there})",
        {"norm": norms},
    )
