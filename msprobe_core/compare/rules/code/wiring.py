"""The runs pass on the outputs of different calls, or different weights."""

import re

from msprobe_core.compare.blame.site import makers
from msprobe_core.compare.pair.run import value_of
from msprobe_core.compare.rules.case import Case, Reason, named
from msprobe_core.dump.records import Leaf


def wiring(case: Case) -> Reason | None:
    value, pairing = case.value, case.graph.pairing
    ours, theirs = makers(pairing, value)
    if value.phase != "forward" or value.role != "passed" or value.target is None or value.golden is None:
        return None
    names = [
        _made_by(made) if made else _kept_as(leaf) for made, leaf in ((ours, value.target), (theirs, value.golden))
    ]
    if not all(names) or names[0] == names[1] or (ours and ours.call is value.call):
        return None
    if ours and theirs and theirs.call is pairing.partner.get(value.call):
        return Reason(f"it returns the output of {named(ours.call)} as it is, where the golden run computes more")
    verb = "returns" if value.scope is value.call else f"gives {named(value.call)}"
    return Reason(f"it {verb} {names[0]}, where the golden run has {names[1]}")


def _made_by(leaf: Leaf) -> str:
    """The module that returns the value, which users know better than the op inside it."""
    outer = leaf.call.parent
    if outer is not None and any(value_of(one) == value_of(leaf) for one in outer.tensors("output")):
        return f"the output of {named(outer)}"
    return f"the output of {leaf.call.name.removesuffix('.forward')}"


def _kept_as(leaf: Leaf) -> str:
    kept = re.search(r"\.(parameter|buffer)s\.(.+)", leaf.origin)
    return f"the {kept[1]} {kept[2]}" if kept else ""
