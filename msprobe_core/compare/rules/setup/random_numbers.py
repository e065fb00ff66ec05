"""A random op draws other numbers."""

from msprobe_core.compare.rules.case import Case, Reason
from msprobe_core.ops.traits import Trait


def random_numbers(case: Case) -> Reason | None:
    side = case.graph.pairing.target
    if case.value.phase != "forward" or case.unpaired != ([], []) or not side.traits(case.site.call) & Trait.RANDOM:
        return None
    return Reason("it draws other random numbers (seed_all(rm_dropout=True) turns dropout off)")
