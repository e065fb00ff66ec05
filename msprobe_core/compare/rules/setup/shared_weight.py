"""A weight that only one run shares between two layers gets the gradients of both."""

from msprobe_core.compare.pair.run import Side
from msprobe_core.compare.rules.case import Case, Reason, named
from msprobe_core.compare.rules.setup.lost_share import other_uses
from msprobe_core.dump.records import Leaf


def shared_weight(case: Case) -> Reason | None:
    value, pairing = case.value, case.graph.pairing
    weight = case.graph.at.get(value.subject) if value.of_weight and value.subject else None
    if weight is None or weight.target is None or weight.golden is None:
        return None
    ours, theirs = _owners(weight.target, pairing.target), _owners(weight.golden, pairing.golden)
    if (len(ours) > 1) == (len(theirs) > 1):
        return None
    if other_uses(pairing.target, weight.target) and other_uses(pairing.golden, weight.golden):
        return None  # one run uses the weight directly where the other has a second layer
    owners, where = (ours, "here") if len(ours) > 1 else (theirs, "in the golden run")
    return Reason(f"{' and '.join(owners[:2])} share their {weight.target.label} only {where}", {"owners": owners})


def _owners(weight: Leaf, side: Side) -> list[str]:
    """The modules that hold this very tensor. Without an origin, equal values would pass for it."""
    held = (leaf for call in side.calls if call.kind == "module" for leaf in call.tensors("parameters"))
    return list(dict.fromkeys(named(leaf.call) for leaf in held if weight.origin and leaf.origin == weight.origin))
