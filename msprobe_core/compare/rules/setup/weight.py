"""A parameter or buffer differs by more than its storage explains."""

from msprobe_core.compare.measure import patterns
from msprobe_core.compare.pair.similarity import agree
from msprobe_core.compare.rules import values
from msprobe_core.compare.rules.case import Case, Reason, first_reason


def weight(case: Case) -> Reason | None:
    value, target, golden = case.value, case.value.target, case.value.golden
    if value.role not in ("weight", "state") or target is None or golden is None:
        return None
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
