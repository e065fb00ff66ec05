"""Whether integers or booleans differ only because scores tie, or values lie at a threshold."""

import math

from msprobe_core.compare.graph.code import code_of
from msprobe_core.compare.graph.nodes import Graph, Observation, Unpaired
from msprobe_core.compare.measure.integers import Mismatch
from msprobe_core.compare.pair.run import INPUTS
from msprobe_core.compare.predict import constants as c
from msprobe_core.compare.predict.operation import rms
from msprobe_core.compare.predict.rounding import jump_bound
from msprobe_core.dump.records import Call
from msprobe_core.numerics.dtypes import roundoff
from msprobe_core.ops.traits import Trait


def is_tie(graph: Graph, value: Observation, inherited: float) -> bool:
    """`inherited` is the error that the scores are taken to have."""
    if value.difference.relation == "shape" or not (value.target and value.golden and value.leaf.is_tensor):
        return False
    perturbation = max(inherited, value.drift) if 0 < inherited < 1 else 0.0
    size = value.leaf.size or 1
    code = code_of(graph, value)
    # One run may sort the other way and then flip the indices, so look for the choosing op upstream too.
    earlier = (up for node in code.gap if type(node) is Unpaired for up in node.upstream if isinstance(up, Observation))
    calls = code.calls + [(graph.pairing.target, up.call) for up in earlier if up.role == "output" and up.error]
    choices = [call for side, call in calls if side.traits(call) & Trait.CHOOSING]
    if choices and all(call.margins is not None for call in choices):
        mismatch = graph.ruler.mismatch(value.target, value.golden)
        rows = 1 if mismatch is None else _rows_that_differ(mismatch, choices[0])
        return any(_tied_rows(call, perturbation) >= rows for call in choices)
    # Without recorded margins a tie cannot be ruled out. The bound on the results still applies.
    if choices and perturbation * size > c.UNLIKELY:
        return True
    return value.error <= jump_bound(perturbation, size, math.sqrt(2 / size))


def _rows_that_differ(mismatch: Mismatch, choice: Call) -> float:
    """At least so many of the choice's rows. A count that is not exact may be twice too high."""
    places = mismatch.places
    count = mismatch.differing if mismatch.is_exact else mismatch.differing / 2
    if places.ndim > 1:
        return max(1, count / max(places.shape), min(int(places.any(axis).sum()) for axis in range(places.ndim)))
    return max(1, count, int(places.sum())) if len(choice.tensors(*INPUTS)[0].shape) > 1 else 1


def _tied_rows(call: Call, perturbation: float) -> float:
    """How many of a choice's rows have scores within their error of one another; infinite if all that are listed do."""
    scores = next(iter(call.tensors(*INPUTS)), None)
    if scores is None or not call.margins:
        return 0
    largest = max(abs(extreme or 0.0) for extreme in scores.statistics[: 1 if scores.tensor.masked else 2])
    noise = 2 * (c.GAIN * perturbation * rms(scores) + roundoff(scores.dtype) * largest) if perturbation else 0.0
    return math.inf if call.margins[-1] <= noise else sum(margin <= noise for margin in call.margins)
