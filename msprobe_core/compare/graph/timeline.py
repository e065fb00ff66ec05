"""Walk through a step in the target's order, with each backward pass where it ran."""

from msprobe_core.compare.graph.backward import BackwardTrace
from msprobe_core.compare.graph.forward import ForwardTrace, Scope
from msprobe_core.compare.pair.run import Side
from msprobe_core.dump.records import Call


def follow(forward: ForwardTrace) -> float:
    """Make every observation of a step. Returns the loss scale that the target's gradients were divided by."""
    target, top = forward.pairing.target, forward.scopes[None]
    outermost = set(target.children.get(None, ()))
    passes = _Passes(forward) if target.has_backward and forward.pairing.golden.has_backward else None
    saved_gradients = []
    for call in target.dump.calls:
        if call in outermost or (call.kind == "debug" and not call.is_backward):
            if passes is not None:
                passes.catch_up(call.index)
                passes.expect(call)
            forward.visit(call, top)
        elif call.kind == "debug":
            saved_gradients.append(call)
        elif call.is_backward and passes is not None:
            passes.note(call)
    for call in reversed(saved_gradients):
        forward.visit(call, top)
    if passes is None:
        return 1.0
    passes.catch_up(len(target.dump.calls))
    passes.backward.visit_absent_parameters()
    return passes.backward.loss_scale


class _Passes:
    """The outermost calls whose gradients are still to come. A pipeline keeps several batches waiting."""

    def __init__(self, forward: ForwardTrace) -> None:
        self.backward = BackwardTrace(forward)
        self._forward = forward
        self._waiting: list[tuple[int, Call]] = []
        self._parameters: list[Call] = []
        self._due = False

    def expect(self, call: Call) -> None:
        self._waiting.append((_first_gradient(call, self._forward.pairing.target), call))

    def note(self, record: Call) -> None:
        if record.kind == "parameters_grad":  # older releases of the peer write these during the forward pass
            self._parameters.append(record)
        else:
            self._due = True

    def catch_up(self, now: int) -> None:
        if not self._due and now < len(self._forward.pairing.target.dump.calls):
            return
        scope = Scope(None)
        scope.add([self._forward.scopes[None].node()])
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
