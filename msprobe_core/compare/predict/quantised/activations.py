"""Noise hides the difference between two activation functions, but each run alone shows which one it has applied."""

from collections.abc import Callable

import numpy as np

from msprobe_core.compare.graph.nodes import Graph, Observation
from msprobe_core.compare.pair.run import INPUTS, Side
from msprobe_core.compare.predict.quantised.faults import ends_of
from msprobe_core.dump.records import Call
from msprobe_core.numerics.dtypes import Array, roundoff

Function = Callable[[Array], Array]

_FUNCTIONS: dict[str, Function] = {
    "relu": lambda x: np.maximum(x, 0),
    "gelu": lambda x: x * (1 + np.tanh(0.7978846 * (x + 0.044715 * x**3))) / 2,
    "silu": lambda x: x * (1 + np.tanh(x / 2)) / 2,
    "sigmoid": lambda x: (1 + np.tanh(x / 2)) / 2,
    "tanh": np.tanh,
}
_APPROXIMATION = 1e-3  # between the two formulas of GELU
_MANY, _NEAR = 1000, 0.1  # of so many elements, one comes this near to the function's lowest value


def other_functions(graph: Graph) -> list[Observation]:
    """The outputs of modules that are a known function in one run, and give extremes that it cannot in the other."""
    found = []
    for call, other in graph.pairing.partner.items():
        if call.kind == "module" and call.op != other.op and not call.is_backward:
            known = [_function(side, own) for side, own in zip(graph.pairing.sides, (call, other))]
            if any(function and _cannot_give(function, own) for function, own in zip(known, (other, call))):
                found += [graph.at[leaf] for leaf in call.tensors("output") if leaf in graph.at]
    return found


def _cannot_give(function: Function, call: Call) -> bool:
    leaves = call.tensors(*INPUTS, "output")
    if len(leaves) != 2 or leaves[0].shape != leaves[1].shape or leaves[1].tensor.steps or call.form.output_steps:
        return False
    (low, high), (lowest, highest) = map(ends_of, leaves)
    if not low < 0 < high or leaves[0].statistics == leaves[1].statistics:  # the function may be fused into a layer
        return False
    slack = _APPROXIMATION + 4 * roundoff(leaves[1].dtype) * max(1.0, highest)
    least = function(np.r_[low, np.linspace(max(low, -4.0), 0.0, 256)]).min()
    most = least + _NEAR * abs(least) if leaves[0].size >= _MANY else function(np.array(low))
    return bool(abs(highest - function(np.array(high))) > slack or not least - slack <= lowest <= most + slack)


def _function(side: Side, call: Call) -> Function | None:
    inside = side.children.get(call, [])
    return _FUNCTIONS.get(side.op(inside[0] if len(inside) == 1 else call))
