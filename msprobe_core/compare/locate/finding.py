"""From the value in which a difference shows to the code that made it."""

from msprobe_core.compare.blame.proof import computes
from msprobe_core.compare.blame.search import Finding
from msprobe_core.compare.graph.nodes import Graph, Observation
from msprobe_core.compare.locate.helper_functions import line_that_passes
from msprobe_core.compare.locate.missing_line import site_of_missing
from msprobe_core.compare.locate.site import Site, innermost_around, makers, telling, unpaired_calls
from msprobe_core.compare.pair.pairing import Pairing
from msprobe_core.compare.pair.similarity import agree
from msprobe_core.dump.records import Call


def locate(graph: Graph, finding: Finding) -> Site:
    pairing = graph.pairing
    if finding.objected is not None:
        return Site.of(finding.objected)
    value = _first_in_other_layout(pairing, finding.value)
    if value.role != "passed":
        return Site.of(value.call, _line_inside(pairing, value))
    ours, theirs = unpaired_calls(pairing, value)
    if ours or theirs:
        return _among_unpaired(pairing, value, ours, theirs)
    return _between_calls(graph, value)


def _first_in_other_layout(pairing: Pairing, value: Observation) -> Observation:
    """A wrong transposition hides until a reshape gives both tensors one shape again. Returns where it began."""
    while value.phase == "forward":
        calls = [value.call] if value.role == "output" else unpaired_calls(pairing, value)[0]
        hidden = [up for up in value.operands(value.gap()) if up.difference.relation == "layout"]
        if not hidden or any(computes(pairing.target, call) for call in calls):
            break
        value = hidden[0]
    return value


def _line_inside(pairing: Pairing, value: Observation) -> str:
    """A custom function is paired as one op. The ops inside it show the line at which the two part."""
    if value.phase != "forward" or value.role != "output":
        return ""
    for call, other in zip(value.call.children, pairing.partner[value.call].children):
        are_alike = len(call.leaves) == len(other.leaves) and call.op == other.op
        if call.kind == "api" and not (are_alike and all(map(agree, call.tensors("output"), other.tensors("output")))):
            return call.source if value.call.kind == "api" else ""
    return ""


def _between_calls(graph: Graph, value: Observation) -> Site:
    """No call without a partner made the value: another one was passed on, or unrecorded code made it."""
    pairing, call = graph.pairing, value.call
    if value.scope is call:
        return Site.of(call, _last_line(pairing, value))
    owner = call.parent
    if owner is None or (value.phase == "backward" and pairing.target.sees_every_gradient):
        return Site.of(call)  # a gradient that changes where no op runs was changed by a hook on the call's output
    if not owner.leaves:  # at level L1 a wrong argument shows only at an op, inside the module that chose it
        around = {outer for made in makers(pairing, value) if made for outer in made.call.ancestors()}
        chain = (owner, *owner.ancestors())
        owner = next((outer for outer in chain if not around.isdisjoint((outer, pairing.partner.get(outer)))), owner)
    return Site.of(owner, line_that_passes(graph, value))


def _last_line(pairing: Pairing, value: Observation) -> str:
    """For a module that returns a wrong value: the last line that its own code is known to have run."""
    inside = pairing.target.children.get(value.call, [])
    return inside[-1].source if inside and value.phase == "forward" else ""


def _among_unpaired(pairing: Pairing, value: Observation, ours: list[Call], theirs: list[Call]) -> Site:
    around = value.scope
    if around is value.call and pairing.partner.get(around) not in pairing.golden.children:
        return Site.of(around)  # the golden module does it all in unrecorded code
    if not ours or _only_golden_computes(pairing, ours, theirs):
        return site_of_missing(pairing, value, telling(pairing.golden, theirs, pairing.target, ours))
    ours = telling(pairing.target, ours, pairing.golden, theirs)
    holder = innermost_around(ours)
    if holder is not None and holder.module != ours[0].module:  # several layers: no one of them is to blame
        return Site.of(holder)
    if theirs and around is value.call and ours[0].module == around.module:
        return Site.of(around, ours[0].source)
    return Site.of(ours[0])


def _only_golden_computes(pairing: Pairing, ours: list[Call], theirs: list[Call]) -> bool:
    """Whether the target, besides moving values, does only a part of what the golden run does."""
    done, wanted = (
        {side.op(call) for call in calls if computes(side, call)} for side, calls in zip(pairing.sides, (ours, theirs))
    )
    return done < wanted
