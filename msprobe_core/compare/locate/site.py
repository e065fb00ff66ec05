"""A place in the target's code, and the calls around a value that help to find it."""

import re
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from msprobe_core.compare.blame.proof import computes, is_inert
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
    missing: Call | None = None
    """The golden run's call that the target lacks here."""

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


def origin_name(side: Side, leaf: Leaf) -> str:
    """A tensor in words, by the call that computed it before it was only moved. Users know a module best."""
    made = side.producers.get(value_of(leaf), leaf)
    while not computes(side, made.call) and made.path == "output.0" and len(made.call.tensors("output")) == 1:
        earlier = side.producers.get(value_of(made.call.leaves[0]))
        if earlier is None or earlier.call.index >= made.call.index:
            break
        made = earlier
    outer = made.call.parent
    if outer is not None and outer.module and value_of(made) in map(value_of, outer.tensors("output")):
        return f"the output of {outer.module}"
    call = made.call.name.removesuffix(".forward")
    return f"output {made.path[7:]} of {call}" if len(made.call.tensors("output")) > 1 else f"the output of {call}"


def innermost_around(calls: list[Call]) -> Call | None:
    """The innermost module that is, or holds, each of the calls."""
    chains = [[outer for outer in (call, *call.ancestors()) if outer.kind == "module"] for call in calls]
    return next((module for module in chains[0] if all(module in chain for chain in chains)), None)


def _module_from_stack(stack: Sequence[str]) -> str:
    """For mindstudio-probe's L1 dumps: the attributes through which modules were called. A loop names none."""
    names = []
    for inner, outer in pairwise(stack):
        if _ENTERS_MODULE.search(inner):
            called = set(_ATTRIBUTE_CALL.findall(outer.partition("\n")[2]))
            names += list(called) if len(called) == 1 else []
    return ".".join(reversed(names))
