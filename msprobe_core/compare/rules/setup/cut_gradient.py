"""One run lacks a gradient: a weight is frozen, or a call takes a tensor out of the graph."""

from msprobe_core.compare.blame.proof import computes
from msprobe_core.compare.graph.nodes import Observation
from msprobe_core.compare.locate.site import Site
from msprobe_core.compare.pair.run import INPUTS, STATE, Side, value_of
from msprobe_core.compare.rules.case import Case, Reason, named
from msprobe_core.dump.records import Call, Leaf

_FARTHEST = 200  # tensors that are looked at on the way to the cut


def cut_gradient(case: Case) -> Reason | None:
    value, pairing = case.value, case.graph.pairing
    if value.target is not None and value.golden is not None:
        return None
    is_ours = value.target is None
    side, where = (pairing.target, "here") if is_ours else (pairing.golden, "in the golden run")
    leaf = value.subject
    if leaf is not None and not is_ours:
        leaf = dict(pairing.leaves(leaf.call)).get(leaf)
    message = f"the gradient is cut {where}: no gradient comes back to {named(value.call)}"
    if leaf is None:
        return Reason(message, site=_own_code(value, False))
    if leaf.section in STATE or ".parameters." in leaf.origin:
        return Reason(f"{leaf.label} gets no gradient {where}", site=Site.of(value.call))
    untracked = _untracked_sources(side, leaf)
    cuts = _cuts_before(side, untracked) or _cuts_after(side, leaf)
    if cuts:
        call, message = _described(side, cuts, where)
        chain = (outer if is_ours else pairing.reverse.get(outer) for outer in [call, *call.ancestors()])
        return Reason(message, site=Site.of(next(filter(None, chain), value.call)))
    return _frozen_weight(case, untracked, where) or Reason(message, site=_own_code(value, bool(untracked)))


def _floats(call: Call, *sections: str) -> list[Leaf]:
    return [leaf for leaf in call.tensors(*sections) if leaf.is_float]


def _untracked_sources(side: Side, leaf: Leaf) -> list[Leaf]:
    """The tensor and those that it was computed from, as far back as none of them requires a gradient."""
    found = [] if leaf.requires_grad else [leaf]
    for tensor in found:
        if (made := side.producers.get(value_of(tensor))) and len(found) < _FARTHEST:
            found += [given for given in _floats(made.call, *INPUTS, "parameters") if not given.requires_grad]
    return found


def _cuts_before(side: Side, untracked: list[Leaf]) -> list[Call]:
    """The latest first. MindSpore says only of parameters whether they are tracked, and of the rest `None`."""
    made = (side.producers.get(value_of(leaf)) for leaf in untracked if leaf.requires_grad is False)
    return [leaf.call for leaf in made if leaf and any(_tracked(leaf.call, *INPUTS, "parameters"))]


def _tracked(call: Call, *sections: str) -> list[bool | None]:
    return [leaf.requires_grad for leaf in _floats(call, *sections)]


def _cuts_after(side: Side, leaf: Leaf) -> list[Call]:
    """The last op that takes a tracked tensor's results out of the graph. An earlier one may be for a log."""
    following, cuts = {value_of(leaf)}, []
    for call in side.calls:
        if call.kind == "api" and not following.isdisjoint(map(value_of, _floats(call, *INPUTS))):
            if call.backward or len(following) > _FARTHEST:
                continue
            made = _tracked(call, "output")
            if any(made):
                following.update(map(value_of, call.tensors("output")))
            elif False in made and any(_tracked(call, *INPUTS)):
                cuts.append(call)
    return cuts[-1:]


def _described(side: Side, cuts: list[Call], where: str) -> tuple[Call, str]:
    last = cuts[0]
    if len(set(cuts)) == 1 or not all(computes(side, call) for call in cuts):
        return last, f"{last.op} cuts the gradient {where}"
    untracked = [call for call in last.ancestors() if call.leaves and not any(_tracked(call, "output"))]
    how = "as under no_grad, or in a reentrant checkpoint whose inputs require none"
    return [last, *untracked][-1], f"no gradient is tracked through it {where}, {how}"


def _frozen_weight(case: Case, untracked: list[Leaf], where: str) -> Reason | None:
    is_ours = case.value.target is None
    for leaf in untracked:
        weight = case.graph.values[not is_ours].get(value_of(leaf))
        if isinstance(weight, Observation) and weight.role in ("weight", "state") and leaf.requires_grad is False:
            trained = weight.golden if is_ours else weight.target
            if trained and trained.requires_grad:
                name = trained.label if trained.section in STATE else "its weight"
                return Reason(f"{name} gets no gradient {where}", site=Site.of(weight.call))
    return None


def _own_code(value: Observation, is_untracked: bool) -> Site:
    """The module in whose own code the cut must lie. What is given to a module untracked was cut by its parent."""
    call = value.scope if value.role == "passed" and value.scope else value.call
    if is_untracked and call is value.call and call.kind != "api":
        call = call.parent or call
    return Site.of(call, value.call.source)
