"""A function that never falls takes the extremes of its input to those of its output.

Each run can be held to that alone, so the error that a value inherits hides nothing: a ReLU whose smallest output is
0.004 is wrong, also behind an input that is 2% off.
"""

import math
from collections.abc import Callable

from msprobe_core.compare.graph.nodes import Departure, Graph, Observation
from msprobe_core.compare.pair.run import INPUTS
from msprobe_core.compare.predict import constants as c
from msprobe_core.compare.predict.operation import rms
from msprobe_core.dump.records import Leaf

_RISING: dict[str, Callable[[float], float]] = {
    "relu": lambda x: max(x, 0.0),
    "relu6": lambda x: min(max(x, 0.0), 6.0),
    "tanh": math.tanh,
    "sigmoid": lambda x: (1 + math.tanh(x / 2)) / 2,
    "erf": math.erf,
}


def impossible_extreme(graph: Graph, value: Observation) -> Departure | None:
    """Only if the other run's extremes fit, which shows that the op is the function that its name says."""
    if value.role != "output" or value.phase != "forward" or value.target is None or value.golden is None:
        return None
    pairing = graph.pairing
    name = pairing.target.op(value.call)
    if name not in _RISING or name != pairing.golden.op(value.golden.call):
        return None
    ours, theirs = (_misfit(_RISING[name], result, value.terms.rounding) for result in (value.target, value.golden))
    if ours is None or theirs is None:
        return None
    better, worse = sorted((ours, theirs), key=lambda misfit: misfit.size / misfit.bound)
    return worse if worse.size > worse.bound and better.size <= better.bound else None


def _misfit(function: Callable[[float], float], result: Leaf, rounding: float) -> Departure | None:
    """The extreme that is farther from what the input's gives. None if the statistics do not tell."""
    operands = result.call.tensors(*INPUTS)
    if len(operands) != 1 or operands[0].size != result.size or operands[0].nonfinite or result.nonfinite:
        return None
    # Libraries approximate sigmoid and tanh to an absolute error, which is large beside a result that is nearly zero.
    floor = c.LIBRARY * max(rms(result), 1.0)
    misfits = []
    for given, made in zip(operands[0].statistics[:2], result.statistics[:2]):
        if given is None or made is None:
            return None
        expected = function(given)
        misfits.append(Departure("range", abs(made - expected), rounding * abs(expected) + floor))
    return max(misfits, key=lambda misfit: misfit.size / misfit.bound)
