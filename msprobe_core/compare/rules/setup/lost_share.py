"""A weight has several uses, as a tied embedding has, and one of them seems to send it no gradient in one run."""

from msprobe_core.compare.blame.lone_gradients import has_agreeing_layer
from msprobe_core.compare.locate.site import Site
from msprobe_core.compare.pair.run import INPUTS, Side, value_of
from msprobe_core.compare.rules.case import Case, Reason, named
from msprobe_core.dump.records import Call, Leaf

_MERE_FACTOR = 0.9  # of the error: where the norms differ by so much, the gradient is only scaled


def lost_share(case: Case) -> Reason | None:
    value, graph = case.value, case.graph
    weight = graph.at.get(value.subject) if value in graph.weight_gradients and value.subject else None
    if weight is None or not (weight.target and weight.golden and value.target and value.golden):
        return None
    ours, theirs = other_uses(graph.pairing.target, weight.target), other_uses(graph.pairing.golden, weight.golden)
    norms = value.target.norm / case.scale, value.golden.norm
    is_scaled = abs(norms[0] - norms[1]) > _MERE_FACTOR * value.error * max(norms)
    if not (ours and theirs) or is_scaled or not has_agreeing_layer(graph, value):
        return None
    name = f"{weight.call.module}.{weight.target.label}".lstrip(".")
    here, there = (" and ".join(dict.fromkeys(call.module or named(call) for call in own)) for own in (ours, theirs))
    use = here if here == there else f"{here} ({there} in the golden run)"
    return Reason(
        f"the gradient of {name} differs by {value.error:.1e}, though the gradient that comes back to its layer agrees."
        f" It is smaller {'here' if norms[0] < norms[1] else 'in the golden run'}, as if the weight's other use, in"
        f" {use}, sent it none: look for stop_gradient or detach",
        site=Site.of(ours[0]) if len(ours) == 1 else None,
    )


def other_uses(side: Side, weight: Leaf) -> list[Call]:
    """The innermost calls that take this very tensor, outside the module that it is known by."""
    uses = [
        call
        for call in side.dump.calls
        if weight.origin
        and call.kind in ("api", "module")
        and not call.is_backward
        and call.module != weight.call.module
        and value_of(weight) in map(value_of, call.tensors(*INPUTS, "parameters"))
    ]
    around = {outer for call in uses for outer in call.ancestors()}
    return [call for call in uses if call not in around]
