"""`missing_reduction`: the ranks hold partial sums that are right together, and go on without adding them."""

from functools import reduce
from itertools import dropwhile

from msprobe_core.compare.align.merge.merger import Merged
from msprobe_core.compare.align.structure.outline import is_output
from msprobe_core.compare.align.structure.pieces import are_copies
from msprobe_core.compare.align.structure.run import Module
from msprobe_core.compare.rules.layout.blamed import EXPLAINED, Blamed, Reason, holds_for_most
from msprobe_core.compare.rules.layout.parallel.bias_on_every_rank import bias_of
from msprobe_core.numerics.row_sketch import RowSketch

RULE = "missing_reduction"


def missing_reduction(blamed: Blamed) -> Reason | None:
    count = len(blamed.copies)
    if count < 2 or blamed.is_weight:
        return None
    evidence = {"parts": count}
    if blamed.is_weight_gradient:
        if earlier := _in_backward_pass(blamed):
            return earlier
        if not (combined := _right_together(blamed)):
            return None
        is_general = holds_for_most(blamed, lambda other: _right_together(other) == combined)
        what = "the weights' gradients" if is_general else blamed.label
        message = (
            f"each of {count} ranks keeps its own part of {what}: the {combined} is right, but no all-reduce forms it"
        )
        return Reason(RULE, message, evidence, is_general=is_general)
    sources = _partial_sums(blamed) or [blamed] * (_right_together(blamed) == "sum" and not _is_reduced_later(blamed))
    if not sources:
        return None
    modules = [one.module for one in sources if one.module]
    # Projections of one input have their gradients reduced once, by the module around them.
    around = [module for module in modules if sum(child in modules for child in module.children) > 1]
    message = (
        f"the {count} ranks hold partial sums of {sources[0].label}: the total is right, but no all-reduce forms it"
    )
    return Reason(RULE, message, evidence, (around or modules)[0])


def _in_backward_pass(blamed: Blamed) -> Reason | None:
    """A weight's gradients also differ between ranks behind an activation's gradient that was not reduced."""
    passed = (
        blamed.at(one) for one in blamed.merger.merged.values() if one.is_gradient and one.pair.tokens is not None
    )
    wrong = (one for one in passed if len(one.copies) > 1 and not are_copies(one.actual, one.expected, one.roundoff))
    first = next(wrong, None)
    return None if first is None else missing_reduction(first)


def _right_together(blamed: Blamed) -> str:
    total = reduce(RowSketch.__add__, blamed.copies.values())
    nearest = min((copy - blamed.expected).norm for copy in blamed.copies.values())
    ways = [("sum", total), ("mean", total * (1 / len(blamed.copies)))]
    if (bias := bias_of(blamed)) is not None:  # meant for after the reduction, so each rank has added it
        ways.append(("sum", total - bias * (len(blamed.copies) - 1)))
    return next((name for name, one in ways if (one - blamed.expected).norm < EXPLAINED * nearest), "")


def _is_reduced_later(blamed: Blamed) -> bool:
    """Whether the ranks agree on the next value that a module around it gives out."""
    later = list(dropwhile(lambda one: one is not blamed.merged, blamed.merger.merged.values()))[1:]
    given_out = ((one, one.module.walk()) for one in later if one.module and _is_given_out(one))
    around = (one for one, inside in given_out if any(module is blamed.merged.module for module in inside))
    return next((len(blamed.at(one).copies) == 1 for one in around), False)


def _partial_sums(blamed: Blamed) -> list[Blamed]:
    """Those before the blamed tensor that no whole tensor has replaced since, the earliest first."""
    every = list(blamed.merger.merged.values())
    place = next(place for place, one in enumerate(every) if one is blamed.merged)
    found: list[Blamed] = []
    reduced: set[Module] = set()
    for merged in reversed(every[:place]):
        earlier = blamed.at(merged)
        if merged.is_gradient != blamed.merged.is_gradient:
            break
        if earlier.is_weight or merged.module is None or merged.module in reduced:
            continue
        if earlier.assembly.chosen is None:
            found += [earlier] * (_right_together(earlier) == "sum")
        elif _is_given_out(merged):
            reduced.update(merged.module.walk())
        elif found and not any(share.column for share in earlier.assembly.versions[0]):
            break
    return found[::-1]


def _is_given_out(merged: Merged) -> bool:
    return is_output(merged.place) != merged.is_gradient
