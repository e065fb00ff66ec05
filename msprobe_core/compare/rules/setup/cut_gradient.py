"""One run lacks a gradient: a weight is frozen, or a call takes a tensor out of the graph."""

from msprobe_core.compare.blame.proof import computes
from msprobe_core.compare.blame.site import Site
from msprobe_core.compare.graph.nodes import Observation
from msprobe_core.compare.pair.run import INPUTS, STATE, value_of
from msprobe_core.compare.rules.case import Case, Reason
from msprobe_core.numerics.dtypes import is_float

_FARTHEST = 200  # tensors that are looked at on the way back to the cut


def cut_gradient(case: Case) -> Reason | None:
    value, pairing = case.value, case.graph.pairing
    if value.target is not None and value.golden is not None:
        return None
    is_ours = value.target is None
    side, where = (pairing.target, "here") if is_ours else (pairing.golden, "in the golden run")
    leaf = value.subject
    if leaf is not None and not is_ours:
        leaf = next((other for one, other in pairing.leaves(leaf.call) if one is leaf), None)
    if leaf is not None and (leaf.section in STATE or ".parameters." in leaf.origin):
        return Reason(f"{leaf.label} gets no gradient {where}", site=Site.of(value.call))
    untracked = [] if leaf is None or leaf.requires_grad else [leaf]
    cuts = []
    for one in untracked:
        made = side.producers.get(value_of(one))
        inputs = [given for given in made.call.tensors(*INPUTS, "parameters") if is_float(given.dtype)] if made else []
        # MindSpore says only of parameters whether they are tracked.
        if made and one.requires_grad is False and any(given.requires_grad for given in inputs):
            cuts.append(made.call)
        untracked += [given for given in inputs if not given.requires_grad and len(untracked) < _FARTHEST]
    if cuts:
        last = cuts[0]
        message = f"{last.op} cuts the gradient {where}"
        if len(set(cuts)) > 1 and all(computes(side, call) for call in cuts):
            # The outermost module around the last of them that tracks nothing of what it returns.
            around = [
                call
                for call in last.ancestors()
                if not any(one.requires_grad for one in call.tensors("output")) and call.leaves
            ]
            last = around[-1] if around else last
            how = "as under no_grad, or in a reentrant checkpoint whose inputs require none"
            message = f"no gradient is tracked through it {where}, {how}"
        chain = (call if is_ours else pairing.reverse.get(call) for call in [last, *last.ancestors()])
        return Reason(message, site=Site.of(next(filter(None, chain), value.call)))
    for one in untracked:
        weight = case.graph.values[not is_ours].get(value_of(one))
        if not isinstance(weight, Observation) or weight.role not in ("weight", "state"):
            continue
        trained = weight.golden if is_ours else weight.target
        if trained and trained.requires_grad and one.requires_grad is False:
            name = trained.label if trained.section in STATE else "its weight"
            return Reason(f"{name} gets no gradient {where}", site=Site.of(weight.call))
    call = value.scope if value.role == "passed" and value.scope else value.call
    call = call.parent or call if untracked and call is value.call and call.kind != "api" else call
    return Reason(f"the gradient is cut {where}", site=Site.of(call, value.call.source))
