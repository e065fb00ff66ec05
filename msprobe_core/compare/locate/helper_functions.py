"""A function that is given the wrong tensor is not to blame. The line that calls it is."""

from msprobe_core.compare.graph.nodes import Graph, Observation
from msprobe_core.compare.pair.run import INPUTS, value_of
from msprobe_core.dump.records import Call
from msprobe_core.dump.stacks import Frame, parse_frames


def line_that_passes(graph: Graph, value: Observation) -> str:
    """For a call that takes another tensor than the golden one does: the innermost line that can have chosen it.

    A function can have, if it has that tensor in the golden run too. It has not, if it takes the wrong one wherever it
    should take the right one, and does so in several places.
    """
    call, other = value.call, graph.pairing.partner.get(value.call)
    taken = graph.values[0].get(value_of(value.leaf))
    if other is None or not isinstance(taken, Observation) or taken.golden is None or value.golden is None:
        return call.source
    siblings = graph.pairing.golden.children.get(other.parent, [])
    holders = [sibling for sibling in siblings if value_of(taken.golden) in map(value_of, sibling.leaves)]
    misled = [sibling for sibling in siblings if _is_misled(graph, sibling, value)]
    frames = own_frames(call)
    for depth, frame in frames:
        callers = list(other.stack[depth + 1 :])
        has_it, times_misled = (
            sum(list(sibling.stack[-len(callers) :]) == callers for sibling in calls) for calls in (holders, misled)
        )
        if has_it and (times_misled < 2 or depth == frames[-1][0]):
            return frame.source
    return call.source


def _is_misled(graph: Graph, golden: Call, value: Observation) -> bool:
    """Whether the partner of a golden call is given the same wrong tensor."""
    call = graph.pairing.reverse.get(golden)
    return call is not None and value in map(graph.at.get, call.tensors(*INPUTS))


def shared_line(call: Call, other: Call) -> str:
    """The innermost line that leads to both calls, as the one that picks an implementation of attention does."""
    theirs = {(frame.function, frame.code) for frame in parse_frames(other.stack)}
    return next((frame.source for _, frame in own_frames(call) if (frame.function, frame.code) in theirs), call.source)


def own_frames(call: Call) -> list[tuple[int, Frame]]:
    """With their depths: those of its module's own code, from the call's line outwards, in that line's file."""
    depth = len(call.stack) - len(call.parent.stack) if call.parent else len(call.stack)
    file = call.source.rpartition(":")[0]
    return [item for item in enumerate(parse_frames(call.stack[:depth])) if item[1].file == file]
