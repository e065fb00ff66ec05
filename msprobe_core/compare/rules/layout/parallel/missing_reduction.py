"""`missing_reduction`: the ranks hold partial sums that are right together, and go on without adding them."""

from functools import reduce
from itertools import dropwhile

from msprobe_core.compare.align.merge.merger import Merged
from msprobe_core.compare.align.structure.outline import is_output
from msprobe_core.compare.align.structure.pieces import are_copies
from msprobe_core.compare.align.structure.run import Module
from msprobe_core.compare.rules.layout.blamed import EXPLAINED, Blamed, LayoutReason, holds_for_most
from msprobe_core.compare.rules.layout.parallel.bias_on_every_rank import bias_of
from msprobe_core.numerics.row_sketch import RowSketch

RULE = "missing_reduction"


def missing_reduction(blamed: Blamed) -> LayoutReason | None:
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
        return LayoutReason(RULE, message, evidence, is_general=is_general)
    sources = _partial_sums(blamed)
    if not sources:
        if _right_together(blamed) != "sum" or _is_reduced_later(blamed):
            return None
        sources = [blamed]
    modules = [source.module for source in sources if source.module]
    # Projections of one input have their gradients reduced once, by the module around them.
    around = [module for module in modules if sum(child in modules for child in module.children) > 1]
    message = (
        f"the {count} ranks hold partial sums of {sources[0].label}: the total is right, but no all-reduce forms it"
    )
    return LayoutReason(RULE, message, evidence, (around or modules)[0])


def _in_backward_pass(blamed: Blamed) -> LayoutReason | None:
    """A weight's gradients also differ between ranks behind an activation's gradient that was not reduced."""
    gradients = (merged for merged in blamed.merger.merged.values() if merged.is_gradient)
    passed = (blamed.at(gradient) for gradient in gradients if gradient.pair.tokens is not None)
    disagreeing = (gradient for gradient in passed if len(gradient.copies) > 1)
    wrong = (
        gradient for gradient in disagreeing if not are_copies(gradient.actual, gradient.expected, gradient.roundoff)
    )
    first = next(wrong, None)
    return None if first is None else missing_reduction(first)


def _right_together(blamed: Blamed) -> str:
    total = reduce(RowSketch.__add__, blamed.copies.values())
    nearest = min((copy - blamed.expected).norm for copy in blamed.copies.values())
    ways = [("sum", total), ("mean", total * (1 / len(blamed.copies)))]
    if (bias := bias_of(blamed)) is not None:  # meant for after the reduction, so each rank has added it
        ways.append(("sum", total - bias * (len(blamed.copies) - 1)))
    return next((name for name, combined in ways if (combined - blamed.expected).norm < EXPLAINED * nearest), "")


def _is_reduced_later(blamed: Blamed) -> bool:
    """Whether the ranks agree on the next value that a module around it gives out."""
    later = list(dropwhile(lambda merged: merged is not blamed.merged, blamed.merger.merged.values()))[1:]
    given_out = ((merged, merged.module.walk()) for merged in later if merged.module and _is_given_out(merged))
    around = (merged for merged, inside in given_out if any(module is blamed.merged.module for module in inside))
    return next((len(blamed.at(merged).copies) == 1 for merged in around), False)


def _partial_sums(blamed: Blamed) -> list[Blamed]:
    """Those before the blamed tensor that no whole tensor has replaced since, the earliest first."""
    every = list(blamed.merger.merged.values())
    place = next(place for place, merged in enumerate(every) if merged is blamed.merged)
    found: list[Blamed] = []
    reduced: set[Module] = set()
    for merged in reversed(every[:place]):
        earlier = blamed.at(merged)
        if merged.is_gradient != blamed.merged.is_gradient:
            break
        if earlier.is_weight or merged.module is None or merged.module in reduced:
            continue
        if earlier.assembly.chosen is None:
            if _right_together(earlier) == "sum":
                found.append(earlier)
        elif _is_given_out(merged):
            reduced.update(merged.module.walk())
        elif found and not any(share.column for share in earlier.assembly.versions[0]):
            break
    return found[::-1]


def _is_given_out(merged: Merged) -> bool:
    return is_output(merged.place) != merged.is_gradient
