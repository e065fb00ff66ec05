"""The tables of rotary embeddings. Their angles are known exactly, so only the table's own dtype excuses an error."""

import math

from msprobe_core.compare.graph.nodes import Graph, Observation
from msprobe_core.dump.records import Call, Leaf
from msprobe_core.numerics.dtypes import roundoff


def angle_tables(graph: Graph) -> dict[Observation, Call]:
    """The outputs of modules that turn stored frequencies into cosines and sines, known by cos² + sin² = 1."""
    tables: dict[Observation, Call] = {}
    for call in graph.pairing.target.calls:
        if call.form.buffers and not call.form.parameters and _are_waves(outputs := call.tensors("output")):
            tables.update({graph.at[leaf]: call for leaf in outputs if leaf in graph.at})
    return tables


def _are_waves(outputs: list[Leaf]) -> bool:
    if len(outputs) != 2 or outputs[0].shape != outputs[1].shape or any(leaf.requires_grad for leaf in outputs):
        return False
    peak = max(leaf.statistics[0] or 0.0 for leaf in outputs)  # 1, unless the table is scaled
    squares = sum(leaf.norm**2 for leaf in outputs)
    return peak > 0 and math.isclose(squares, outputs[0].size * peak**2, rel_tol=3 * roundoff("bfloat16"))
