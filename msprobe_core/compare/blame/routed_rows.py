"""A tie sends a few tokens to other experts. It excuses those rows, and not the typical one."""

import math
from collections.abc import Iterator

from msprobe_core.compare.graph.nodes import Graph, Observation
from msprobe_core.compare.pair.run import INPUTS, STATE
from msprobe_core.compare.predict import constants as c
from msprobe_core.compare.predict.precision import Precision
from msprobe_core.dump.records import Call

_MOST_REROUTED = 1 / 3  # of the rows; the median is then one that kept its experts


def beyond_ties(graph: Graph, precision: Precision) -> Iterator[str]:
    """A sentence for each module that takes tokens with their choices, and gives most of them a wrong result."""
    if precision.is_quantised or not any(value.is_tie for value in graph.observations):
        return
    for call in graph.pairing.target.calls:
        if call.kind != "module" or (output := _routed_output(graph, call)) is None or not output.difference.rows:
            continue
        given = (graph.at[leaf] for leaf in call.tensors(*INPUTS, *STATE) if leaf in graph.at and leaf.is_float)
        inherited = max(max(value.error, c.DRIFT_SHARE * value.drift) for value in given)
        bound = c.GAIN * c.REGION_GAIN * inherited + precision.rounding + precision.weight_drift + c.LIBRARY
        if (typical := output.difference.rows.typical) > bound:
            yield (
                f"a typical row of {output.leaf.row} in {call.module} differs by {typical:.1e}, where rounding explains"
                f" at most {bound:.1e}"
            )


def _routed_output(graph: Graph, call: Call) -> Observation | None:
    """None unless the call takes a row and some choices for each token, and gives a row. Few choices may differ."""
    output = next(map(graph.at.get, call.tensors("output")), None)
    if output is None or output.is_hidden:
        return None
    given = [graph.at[leaf] for leaf in call.tensors(*INPUTS) if leaf in graph.at]
    rows = math.prod(output.leaf.shape[:-1])
    indices = (value for value in given if "int" in value.leaf.dtype and len(value.leaf.shape) > 1)
    choices = [value for value in indices if math.prod(value.leaf.shape[:-1]) == rows]
    are_few = all(value.error**2 * value.leaf.size <= _MOST_REROUTED * rows for value in choices)
    has_tokens = any(value.leaf.is_float and value.leaf.shape == output.leaf.shape for value in given)
    return output if choices and are_few and has_tokens else None
