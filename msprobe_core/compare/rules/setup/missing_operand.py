"""One run gives a layer a tensor, such as a bias, that the other does not."""

from msprobe_core.compare.pair.run import INPUTS, STATE
from msprobe_core.compare.rules.case import Case, Reason, named


def missing_operand(case: Case) -> Reason | None:
    pairing, call = case.graph.pairing, case.site.call
    if case.value.phase != "forward" or call not in pairing.partner:
        return None
    paired = {leaf for pair in pairing.leaves(call) for leaf in pair}
    other = pairing.partner[call]
    for own, rest, side, where in (
        (other, call, pairing.golden, "in the golden run"),
        (call, other, pairing.target, "here"),
    ):
        given = [leaf for leaf in own.tensors(*INPUTS) if own.kind == "api" and leaf.label != leaf.path]
        # Parameters that a module lacks may be in its submodules.
        held = [] if any(child.kind == "module" for child in rest.children) else own.tensors("parameters")
        has_more = len(own.tensors(*INPUTS, *STATE)) > len(rest.tensors(*INPUTS, *STATE))
        for leaf in (*held, *given):
            if has_more and leaf not in paired and (leaf.norm or leaf.nonfinite):
                is_held = own.kind != "api" or not (
                    rest.parent and any(weight.label == leaf.label for weight in rest.parent.tensors("parameters"))
                )
                is_weight = leaf.section in STATE or ".parameters." in leaf.origin or side.is_weight(leaf)
                how = "exists only" if is_held and is_weight else f"is passed to {named(own)} only"
                return Reason(f"{leaf.label} {how} {where}", {"operand": leaf.label})
    return None
