"""A weight's gradient that is grossly wrong, though all that its layer makes it from agrees."""

from collections.abc import Container

from msprobe_core.compare.graph.nodes import Graph, Node, Observation
from msprobe_core.compare.pair.run import INPUTS
from msprobe_core.compare.predict.precision import Precision
from msprobe_core.compare.predict.rounding import result_bound

_LEAST_ERROR = 0.1
_STANDS_OUT = 100.0  # times the errors around it, which leaves room for a sum that cancels


def lone_gradients(graph: Graph, precision: Precision, results: Container[Node]) -> list[Observation]:
    """An unrelated difference in the same module, such as a mask in another form, may have widened their bounds."""
    if any(value.is_tie for value in graph.observations):
        return []
    found = []
    for value in graph.weight_gradients:
        limit = max(_LEAST_ERROR, result_bound(precision.roundoff, value.magnified, True))
        is_judged = value in results and len(value.leaf.shape) > 1 and not value.is_hidden
        if is_judged and value.error > limit and has_agreeing_layer(graph, value):
            found.append(value)
    return found


def has_agreeing_layer(graph: Graph, gradient: Observation) -> bool:
    """Whether the inputs of a weight's layer, and the gradients that come back to it, agree far better than its own."""
    layer = gradient.call.module
    calls = [call for call in graph.pairing.target.calls if call.kind == "module" and call.module == layer]
    arriving = [graph.at.get(leaf) for call in calls for record in call.backward for leaf in record.tensors("input")]
    given = [graph.at.get(leaf) for call in calls for leaf in call.tensors(*INPUTS)]
    return bool(arriving) and all(
        value is not None and _STANDS_OUT * value.error < gradient.error for value in (*arriving, *given)
    )
