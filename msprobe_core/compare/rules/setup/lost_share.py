"""A weight has several uses, as a tied embedding has, and one of them sends it no gradient in one run."""

import math

import numpy as np

from msprobe_core.compare.blame.lone_gradients import has_agreeing_layer
from msprobe_core.compare.locate.site import Site
from msprobe_core.compare.pair.leaves import gradient_of
from msprobe_core.compare.pair.run import INPUTS, Side, value_of
from msprobe_core.compare.rules.case import Case, Reason, named
from msprobe_core.dump.records import Call, Leaf
from msprobe_core.numerics import fingerprint
from msprobe_core.numerics.dtypes import Array

_LEFT_OVER = 0.1  # of the difference, once the lost share is taken out


def lost_share(case: Case) -> Reason | None:
    value, pairing = case.value, case.graph.pairing
    weight = case.graph.at.get(value.subject) if value in case.graph.weight_gradients and value.subject else None
    if weight is None or not (weight.target and weight.golden and value.target and value.golden):
        return None
    ours, theirs = _other_uses(pairing.target, weight.target), _other_uses(pairing.golden, weight.golden)
    if not (ours and theirs):
        return None
    name = f"{weight.call.module}.{weight.target.label}".lstrip(".")
    surplus = _projections(value.target) / case.scale - _projections(value.golden)
    use = ours[0] if len(ours) == 1 else None
    if sending := _use_that_sends(theirs, weight.golden, -surplus):
        use = pairing.reverse.get(sending, use)
        message = f"{name} gets no gradient here from its use in {_user(sending)}, as it does in the golden run"
    elif sending := _use_that_sends(ours, weight.target, surplus * case.scale):
        use = sending
        message = f"{name} gets a gradient from its use in {_user(sending)} here, and none in the golden run"
    elif has_agreeing_layer(case.graph, value):
        message = (
            f"the gradient of {name} differs by {value.error:.1e}, though the one that comes back to its layer agrees;"
            f" it is also used in {_user(ours[0])}, which may send it none in one run"
        )
    else:
        return None
    return Reason(f"{message}: look for stop_gradient or detach", site=Site.of(use) if use else None)


def _other_uses(side: Side, weight: Leaf) -> list[Call]:
    """The innermost calls that take this very tensor, outside the module that it is known by."""
    uses = [call for call in side.calls if weight.origin and call.module != weight.call.module and _taken(call, weight)]
    around = {outer for call in uses for outer in call.ancestors()}
    return [call for call in uses if call not in around]


def _taken(call: Call, weight: Leaf) -> list[str]:
    return [leaf.path for leaf in call.tensors(*INPUTS, "parameters") if value_of(leaf) == value_of(weight)]


def _use_that_sends(uses: list[Call], weight: Leaf, difference: Array) -> Call | None:
    """The one whose share of the weight's gradient is that difference."""
    for call in uses:
        sent = (leaf for record in call.backward for leaf in record.tensors("output"))
        for share in (leaf for leaf in sent if gradient_of(leaf) in _taken(call, weight)):
            if math.dist(_projections(share), difference) < _LEFT_OVER * math.hypot(*difference):
                return call
    return None


def _projections(leaf: Leaf) -> Array:
    """NaN without a fingerprint, so that it is near to nothing."""
    return np.array(fingerprint.unpack(leaf.fingerprint, leaf.norm) if leaf.fingerprint else [math.nan] * 16)


def _user(call: Call) -> str:
    return call.module or named(call)
