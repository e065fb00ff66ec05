"""The runs pass on the outputs of different calls, or different weights."""

import re

from msprobe_core.compare.locate.site import makers, origin_name
from msprobe_core.compare.pair.run import INPUTS, Side, value_of
from msprobe_core.compare.rules.case import Case, Reason, named
from msprobe_core.dump.records import Leaf


def wiring(case: Case) -> Reason | None:
    value, pairing = case.value, case.graph.pairing
    ours, theirs = makers(pairing, value)
    if value.phase != "forward" or value.role != "passed" or value.target is None or value.golden is None:
        return None
    names = [
        origin_name(side, made) if made else _kept_as(side, leaf) or _given_to(leaf)
        for side, made, leaf in zip(pairing.sides, (ours, theirs), (value.target, value.golden))
    ]
    if not all(names) or names[0] == names[1] or (ours and ours.call is value.call):
        return None
    if ours and theirs and theirs.call is pairing.partner.get(value.call):
        return Reason(f"it returns the output of {named(ours.call)} as it is, where the golden run computes more")
    verb = "returns" if value.scope is value.call else f"gives {named(value.call)}"
    return Reason(f"it {verb} {names[0]}, where the golden run has {names[1]}")


def _kept_as(side: Side, leaf: Leaf) -> str:
    if path := side.borrowed.get(value_of(leaf)):
        return f"the parameter {path}"
    kept = re.search(r"\.(parameter|buffer)s\.(.+)", leaf.origin)
    return f"the {kept[1]} {kept[2]}" if kept else ""


def _given_to(leaf: Leaf) -> str:
    """No recorded call makes the golden value that an isolated module is given."""
    for outer in leaf.call.ancestors():
        if outer.kind == "module" and value_of(leaf) in map(value_of, outer.tensors(*INPUTS)):
            return f"the input of {outer.module or 'the model'}"
    return ""
