"""Which call of the target run a finding is laid to."""

import re
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from msprobe_core.compare.blame.proof import computes, is_inert
from msprobe_core.compare.blame.search import Finding
from msprobe_core.compare.graph.nodes import Observation, Unpaired
from msprobe_core.compare.pair.pairing import Pairing
from msprobe_core.compare.pair.run import Side, value_of
from msprobe_core.dump.records import Call, Leaf

_ENTERS_MODULE = re.compile(r"nn[/\\](modules[/\\]module|cell)\.py, line \d+, in (_wrapped_call_impl|__call__),")
_ATTRIBUTE_CALL = re.compile(r"\bself\.([\w.]+)\(")


class Site(NamedTuple):
    call: Call
    module: str
    source: str

    @classmethod
    def of(cls, call: Call, source: str = "") -> "Site":
        module = call.module if call.module or call.form.module is not None else _module_from_stack(call.stack)
        return cls(call, module, source or call.source)


def unpaired_calls(pairing: Pairing, value: Observation) -> tuple[list[Call], list[Call]]:
    """The calls of each run that made a value and have no partner, in order, without those that change nothing."""
    nodes = [node for node in value.gap() if isinstance(node, Unpaired) and not is_inert(node.call)]
    # Those in the module where the difference shows come first: an unpaired mask from outside reaches them all.
    around = {value.scope, value.scope and pairing.partner.get(value.scope)}
    nodes = [node for node in nodes if around.intersection(node.call.ancestors())] or nodes
    ours, theirs = (
        sorted({node.call for node in nodes if node.in_target == in_target}, key=lambda call: call.index)
        for in_target in (True, False)
    )
    ours = [call for call in ours if call not in pairing.partner or computes(pairing.target, call)]
    return ours, [call for call in theirs if call not in pairing.reverse]


def telling(side: Side, calls: list[Call], other_side: Side, others: list[Call]) -> list[Call]:
    """The calls that say most: those of ops that the other run lacks here, and that compute something."""
    names = set(map(other_side.op, others))
    own = [call for call in calls if side.op(call) not in names] or calls
    return [call for call in own if computes(side, call)] or own


def makers(pairing: Pairing, value: Observation) -> tuple[Leaf | None, Leaf | None]:
    """The output in which the value first appears, in each run."""
    return (
        value.target and pairing.target.producers.get(value_of(value.target)),
        value.golden and pairing.golden.producers.get(value_of(value.golden)),
    )


def locate(pairing: Pairing, finding: Finding) -> Site:
    value, call = finding.value, finding.value.call
    if finding.objected is not None or value.role != "passed":
        return Site.of(finding.objected or call)
    ours, theirs = unpaired_calls(pairing, value)
    if ours or theirs:
        return _among_unpaired(pairing, value, telling(pairing.target, ours, pairing.golden, theirs), theirs)
    owner = call if value.scope is call else call.parent
    if value.phase == "backward" and value.scope is not call and pairing.target.sees_every_op:
        return Site.of(call)  # its gradient was changed where no op ran, so by a hook on its output
    if owner is None:
        return Site.of(call)
    if not owner.leaves:  # at level L1 a wrong argument shows only at an op, inside the module that chose it
        around = {outer for made in makers(pairing, value) if made for outer in made.call.ancestors()}
        chain = (owner, *owner.ancestors())
        owner = next((one for one in chain if one in around or pairing.partner.get(one) in around), owner)
    return Site.of(owner, call.source)


def _among_unpaired(pairing: Pairing, value: Observation, ours: list[Call], theirs: list[Call]) -> Site:
    around = value.scope
    if around is value.call and pairing.partner.get(around) not in pairing.golden.children:
        return Site.of(around)  # the golden module does it all in unrecorded code
    holder = innermost_around(ours) if ours else None
    if holder is not None and holder.module != ours[0].module:  # several layers: no one of them is to blame
        return Site.of(holder)
    if ours and not (theirs and around is value.call and ours[0].module == around.module):
        return Site.of(ours[0])
    if not ours:
        last = telling(pairing.golden, theirs, pairing.target, [])[0]
        around = next((pairing.reverse[call] for call in last.ancestors() if call in pairing.reverse), None)
    if around is None:
        return Site(value.call, "", value.call.source)
    return Site.of(around, ours[0].source if ours else value.call.source if value.call.parent is around else "")


def innermost_around(calls: list[Call]) -> Call | None:
    """The innermost module that is, or holds, each of the calls."""
    chains = [[one for one in (call, *call.ancestors()) if one.kind == "module"] for call in calls]
    return next((module for module in chains[0] if all(module in chain for chain in chains)), None)


def _module_from_stack(stack: Sequence[str]) -> str:
    """For mindstudio-probe's L1 dumps: the attributes through which modules were called. A loop names none."""
    names = []
    for inner, outer in pairwise(stack):
        if _ENTERS_MODULE.search(inner):
            called = set(_ATTRIBUTE_CALL.findall(outer.partition("\n")[2]))
            names += list(called) if len(called) == 1 else []
    return ".".join(reversed(names))
