"""Build the graph of a step in the target's order, with each backward pass where it ran."""

from msprobe_core.compare.graph.backward import BackwardPass
from msprobe_core.compare.graph.forward import ForwardPass
from msprobe_core.compare.graph.loss_scale import find_loss_scale
from msprobe_core.compare.graph.nodes import Graph, Scope
from msprobe_core.compare.measure.ruler import Ruler
from msprobe_core.compare.pair.ends import paired_ends
from msprobe_core.compare.pair.pairing import Pairing
from msprobe_core.compare.pair.run import Side
from msprobe_core.dump.records import Call


def build_graph(pairing: Pairing, as_loaded: bool = True) -> Graph:
    target = pairing.target
    graph = Graph(pairing, Ruler(target.dump, pairing.golden.dump))
    forward, top, outermost = ForwardPass(graph, as_loaded), graph.scopes[None], set(target.children.get(None, ()))
    passes = _Passes(graph) if target.has_backward and pairing.golden.has_backward else None
    saved_gradients, ends = (
        [],
        {(leaf.call.ancestors() or [leaf.call])[-1]: (leaf, other) for leaf, other in paired_ends(pairing)},
    )
    for call in target.dump.calls:
        if call in outermost or (call.kind == "debug" and not call.is_backward):
            if passes is not None:
                passes.catch_up(call.index)
                passes.expect(call)
            forward.visit(call, top)
            if call in ends:
                forward.visit_end(*ends[call], top)
        elif call.kind == "debug":
            saved_gradients.append(call)
        elif call.is_backward and passes is not None:
            passes.note(call)
    for call in reversed(saved_gradients):
        forward.visit(call, top)
    if passes is not None:
        passes.catch_up(len(target.dump.calls))
        passes.backward.visit_absent_parameters()
        passes.backward.visit_accumulated()
    graph.measure()
    return graph


class _Passes:
    """The outermost calls whose gradients are still to come. A pipeline keeps several batches waiting."""

    def __init__(self, graph: Graph) -> None:
        graph.loss_scale = find_loss_scale(graph.pairing)
        self.backward = BackwardPass(graph)
        self._graph = graph
        self._waiting: list[tuple[int, Call]] = []
        self._parameters: list[Call] = []
        self._due = False

    def expect(self, call: Call) -> None:
        self._waiting.append((_first_gradient(call, self._graph.pairing.target), call))

    def note(self, record: Call) -> None:
        if record.kind == "parameters_grad":  # older releases of mindstudio-probe write these during the forward pass
            self._parameters.append(record)
        else:
            self._due = True

    def catch_up(self, now: int) -> None:
        if not self._due and now < len(self._graph.pairing.target.dump.calls):
            return
        self.backward.visit_recomputations(now)
        scope = Scope(self._graph, None)
        scope.add([self._graph.scopes[None].node()])
        for begins, call in reversed(self._waiting):
            if begins < now:
                self.backward.visit(call, scope)
        for record in self._parameters:
            self.backward.visit_parameters(record)
        self._waiting = [(begins, call) for begins, call in self._waiting if begins >= now]
        self._parameters, self._due = [], False


def _first_gradient(call: Call, side: Side) -> int:
    """Where the backward records of a call, or else of the calls inside it, begin; -1 if there are none."""
    if call.backward:
        return call.backward[0].index
    inside = (_first_gradient(child, side) for child in reversed(side.children.get(call, ())))
    return next((index for index in inside if index >= 0), -1)
