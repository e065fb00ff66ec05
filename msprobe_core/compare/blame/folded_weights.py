"""A weight differs harmlessly if others were folded into it, as BatchNorm's or LoRA's are. One run then has more."""

from msprobe_core.compare.pair.pairing import Pairing
from msprobe_core.compare.pair.run import STATE
from msprobe_core.dump.records import Call


def may_be_folded(pairing: Pairing, layer: Call) -> bool:
    """Whether the layer, or one inside it or beside it, holds weights in one run only."""
    other = pairing.partner[layer]
    return any(
        _has_lone_weights(pairing, neighbour)
        for side, call in zip(pairing.sides, (layer, other))
        for neighbour in (*side.children.get(call.parent, ()), *side.children.get(call, ()))
    )


def _has_lone_weights(pairing: Pairing, call: Call) -> bool:
    other = pairing.partner.get(call) or pairing.reverse.get(call)
    return len(call.tensors(*STATE)) > (len(other.tensors(*STATE)) if other else 0)
