"""A function that is given the wrong tensor is not to blame. The line that calls it is."""

from msprobe_core.compare.graph.nodes import Graph, Observation
from msprobe_core.compare.pair.run import value_of
from msprobe_core.dump.stacks import parse_frames


def line_that_passes(graph: Graph, value: Observation) -> str:
    """For a call that takes another tensor than the golden one does: the innermost line that should have it in hand.

    That is the case if, in the golden run, some call within the same run of that line's function takes or gives it.
    """
    call, other = value.call, graph.pairing.partner.get(value.call)
    taken = graph.values[0].get(value_of(value.leaf))
    if other is None or not isinstance(taken, Observation) or taken.golden is None or taken is value:
        return call.source
    frames, wanted = parse_frames(call.stack), value_of(taken.golden)
    sources = [frame.source for frame in frames]
    if call.source not in sources or len(frames) != len(other.stack):
        return call.source
    holders = [
        sibling
        for sibling in graph.pairing.golden.children.get(other.parent, ())
        if any(value_of(leaf) == wanted for leaf in sibling.leaves)
    ]
    for depth in range(sources.index(call.source), len(frames) - 1):
        callers = list(other.stack[depth + 1 :])
        if any(list(holder.stack[-len(callers) :]) == callers for holder in holders):
            return sources[depth]
        if frames[depth + 1].file != frames[depth].file:  # the module's own code begins here
            break
    return call.source
