"""The values of an isolated run that were replaced by golden ones. An error ends there, so they count as results."""

from collections.abc import Container

from msprobe_core.compare.graph.nodes import Graph, Observation
from msprobe_core.compare.pair.run import INPUTS, value_of
from msprobe_core.dump.isolation import read_isolation
from msprobe_core.dump.records import Leaf


def replaced_values(graph: Graph) -> set[Observation]:
    side = graph.pairing.target
    isolation = read_isolation(side.dump.folder) if side.dump.header.isolated else None
    if isolation is None:
        return set()
    calls = {call.name: call for call in side.calls}
    leaves: list[Leaf] = []
    for boundary in isolation.boundaries:
        if (call := calls.get(boundary.record)) is None or not boundary.error or boundary.discrete:
            continue
        if boundary.kind == "output":
            leaves += [leaf for leaf in call.tensors("output") if leaf.row == boundary.row]
        elif boundary.kind == "input gradient":
            leaves += [leaf for backward in call.backward for leaf in backward.tensors("output")]
        elif boundary.kind == "input":
            # The record has the substitute. What it stands for is the last result of its shape that nothing took.
            shapes = [leaf.shape for leaf in call.tensors(*INPUTS) if leaf.row == boundary.row]
            before = (op for op in side.children.get(call.parent, ()) if op.kind == "api" and op.index < call.index)
            made = (leaf for op in before for leaf in op.tensors("output") if leaf.shape in shapes)
            leaves += [leaf for leaf in made if value_of(leaf) not in side.first_use][-1:]
    values = (graph.at[leaf] for leaf in leaves if leaf in graph.at)
    return {value for value in values if value.difference.relation not in ("layout", "shape")}


def inputs_of(graph: Graph, stand_ins: Container[str]) -> set[Observation]:
    """What goes into the modules at these paths, whose outputs were replaced."""
    calls = (call for call in graph.pairing.target.calls if call.kind == "module" and call.module in stand_ins)
    values = (graph.at[leaf] for call in calls for leaf in call.tensors(*INPUTS) if leaf in graph.at)
    return {value for value in values if value.difference.relation not in ("layout", "shape")}
