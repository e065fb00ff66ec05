"""Predict how much of a value's error reaches the outputs, from the norms and means that a plain dump holds.

A relative error passes a layer at about its size, and a sum dilutes it by the share that its term has.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import combinations, islice

import numpy as np

from msprobe_core.compare.graph.nodes import Graph, Observation, Unrecorded
from msprobe_core.compare.predict.operation import rms
from msprobe_core.dump.records import Dump
from msprobe_core.numerics.dtypes import roundoff

_MOST_TERMS = 12  # the latest values that unrecorded code has in hand, among which the terms of a sum are looked for
_MEAN_ROUNDINGS = 8
_STORED_MEAN = 1e-6  # the error of a recorded mean, relative to the root mean square


def reach_of_values(graph: Graph, output: Observation) -> dict[Observation, float]:
    """For each forward value that leads to the output: the square of the output's error per unit of its own."""
    reach: dict[Observation, float] = defaultdict(float, {output: 1.0})
    for value in reversed(graph.observations):
        if value in reach and value.inherited:
            weights = _weights_of_sources(value, graph.pairing.golden.dump)
            total = sum(weights.values()) or 1.0
            for source, weight in weights.items():
                reach[source] += reach[value] * weight / total
    return dict(reach)


def _weights_of_sources(value: Observation, golden: Dump) -> dict[Observation, float]:
    uses = Counter(filter(_is_activation, value.operands(value.gap())))
    sources = list(uses)
    in_hand = dict.fromkeys([*reversed(sources), *filter(_is_activation, islice(_in_hand(value), _MOST_TERMS))])
    for terms in combinations(islice(in_hand, _MOST_TERMS), 2):
        if _is_sum(value, terms):
            return {term: _typical_square(term, golden) for term in terms}
    # Unrecorded code has in hand what its layers take and give. What no layer has taken is left for its own use.
    unused = [source for source in sources if uses[source] == 1]
    return {source: 1.0 for source in unused or sources if source.carried}


def _is_activation(value: Observation) -> bool:
    return value.role in ("output", "passed") and value.leaf.is_float and value.golden is not None


def _in_hand(value: Observation) -> Iterator[Observation]:
    """All that the unrecorded code before a value has had, the latest first."""
    code = next((node for node in value.upstream if isinstance(node, Unrecorded)), None)
    while code is not None:
        yield from (node for node in reversed(code.upstream) if isinstance(node, Observation))
        code = next((node for node in code.upstream if isinstance(node, Unrecorded)), None)


def _typical_square(value: Observation, golden: Dump) -> float:
    """Of an element in a typical row. One token with huge activations would hide what the others are made of."""
    leaf = value.golden or value.leaf
    sketch = golden.sketch(golden.with_sketch(leaf)) if len(leaf.shape) in (2, 3) else None
    if sketch is not None:
        return float(np.median(sketch.squared_norms)) / sketch.width or rms(leaf) ** 2
    for source in value.upstream:  # an op that changes nothing, such as a cast to the same dtype, has no sketch
        if isinstance(source, Observation) and source.golden and source.golden.statistics == leaf.statistics:
            return _typical_square(source, golden)
    return rms(leaf) ** 2


def _is_sum(value: Observation, terms: tuple[Observation, Observation]) -> bool:
    """The mean of a sum is the sum of the means, also where the addition was not recorded."""
    leaf = value.golden
    if leaf is None or not leaf.is_tensor or max(term.leaf.size for term in terms) != leaf.size:
        return False
    means = [term.golden.statistics[2] or 0.0 for term in terms if term.golden is not None]
    slack = rms(leaf) * (_STORED_MEAN + _MEAN_ROUNDINGS * roundoff(leaf.dtype) / math.sqrt(leaf.size or 1))
    return abs((leaf.statistics[2] or 0.0) - sum(means)) <= slack
