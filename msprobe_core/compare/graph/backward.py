"""Follow the backward pass of both runs: the forward tree in reverse, with gradients for values."""

import math
from collections import defaultdict
from collections.abc import Hashable

from msprobe_core.compare.graph.conditioning import backward_magnification
from msprobe_core.compare.graph.forward import ForwardTrace, Scope
from msprobe_core.compare.graph.nodes import Node, Observation, Role
from msprobe_core.compare.pair.estimate import Difference
from msprobe_core.compare.pair.leaves import gradient_of
from msprobe_core.compare.pair.run import INPUTS, is_idle, value_of
from msprobe_core.dump.records import Call, Leaf

_MISSING = Difference(1.0, "statistics", "shape")
_SMALLEST_LOSS_SCALE = 7  # as a power of two; no one accumulates over 128 batches and forgets it by exactly that

_Gradients = tuple[Leaf | None, Leaf | None, Leaf | None]
"""The target's gradient, the golden one, and the target's forward tensor that they belong to."""


class BackwardTrace:
    def __init__(self, forward: ForwardTrace) -> None:
        self._forward = forward
        self._pairing = pairing = forward.pairing
        self._sides = pairing.target, pairing.golden
        self._notices_absence = all(side.is_whole and side.dump.header.format for side in self._sides)
        self._shares: tuple[dict[Hashable, list[Node]], ...] = (defaultdict(list), defaultdict(list))
        """For each run, by forward value: the nodes of the gradients that its users sent back."""
        self._known: dict[tuple[Hashable, Hashable], Observation] = {}
        self._incoming: dict[Hashable, float] = defaultdict(float)
        self.loss_scale = self._find_loss_scale()
        """The power of two by which the target's gradients exceed the golden ones through loss scaling."""
        self._golden_left = {call for call in pairing.golden.calls if call.backward and call not in pairing.reverse}
        self._golden_users: dict[Hashable, list[Call]] = defaultdict(list)
        for call in self._golden_left:
            for leaf in call.tensors("input", "kwargs") if call not in pairing.golden.children else ():
                self._golden_users[value_of(leaf)].append(call)

    def _find_loss_scale(self) -> float:
        if not self._forward.tolerance.is_coarse:
            return 1.0
        ratios = sorted(
            math.log2(leaf.norm / other.norm)
            for call in self._pairing.target.calls[-200:]
            if call.backward and call.backward[0] in self._pairing.partner
            for leaf, other in self._pairing.leaves(call.backward[0])
            if leaf.is_tensor and leaf.norm and other.norm
        )
        middle = ratios[len(ratios) // 2] if ratios else 0.0
        is_scale = abs(middle) >= _SMALLEST_LOSS_SCALE - 0.1 and abs(middle - round(middle)) < 0.1
        return 2.0 ** round(middle) if is_scale else 1.0

    def visit(self, call: Call, scope: Scope) -> None:
        """Observe the gradients of a target call and of all inside it."""
        children = self._pairing.target.children.get(call, ())
        other = self._pairing.partner.get(call)
        if other is None:
            for child in reversed(children):
                self.visit(child, scope)
            if not children or call.kind == "api":
                self._pass_through(0, call, scope)
            return
        if is_idle(call) or is_idle(other):
            self._pull_golden(list(map(value_of, other.tensors("output"))), scope)
            self._pass_through(0, call, scope)
            self._pass_through(1, other, scope)
            return
        incoming, outgoing = self._gradients(call, other)
        norm = max((leaf.norm / self.loss_scale for leaf, _, _ in incoming if leaf), default=0.0)
        # A module's further outputs are often used inside it too, and then their gradients are not all incoming.
        early = self._main_output(call, incoming) if call in self._forward.scopes else incoming
        given: list[Node] = [
            self._observe(self._arriving(one, scope), one, call, scope.call, "passed") for one in early
        ]
        arrived, at, inner = list(given), self._forward.at, None
        if call in self._forward.scopes:
            inner = Scope(call)
            inner.add([*given, self._forward.scopes[call].node()])
            if len(early) < len(incoming) or not early:
                inner.add([scope.node()])
            for child in reversed(children):
                self.visit(child, inner)
            for one in incoming:
                if one not in early:
                    inner.add([self._observe([*self._arriving(one, scope), inner.node()], one, call, call, "passed")])
            self._pass_to_parameters(call, inner, norm)
        else:
            given += [at[leaf] for leaf in call.leaves if leaf in at]
        results: list[Node] = []
        for one in outgoing:
            role: Role = "passed" if children else "result"
            upstream = given if inner is None else self._arriving(one, inner) if children else [inner.node()]
            seen = self._observe(upstream, one, call, call, role, norm)
            results.append(seen)
            self._share(one, seen)
        scope.add(results or arrived or ([inner.node()] if inner else []))

    def _main_output(self, call: Call, incoming: list[_Gradients]) -> list[_Gradients]:
        if len(incoming) < 2:
            return incoming
        first_use = self._pairing.target.first_use
        unused = (one for one in incoming if one[2] is None or first_use.get(value_of(one[2]), math.inf) > call.index)
        main = next(unused, incoming[0])
        return [one for one in incoming if one[2] is main[2]]

    def visit_parameters(self, record: Call) -> None:
        """Observe a `parameters_grad` record, after the calls that it comes from."""
        call = self._pairing.target.repeats.get(record.forward, record.forward) if record.forward else None
        if call is None or record not in self._pairing.partner:
            return
        parameters = {leaf.label: leaf for leaf in call.tensors("parameters")}
        for leaf, other in self._pairing.leaves(record):
            subject = parameters.get(leaf.path)
            if leaf.is_tensor and subject is not None:
                self._observe_parameter((leaf, other, subject), call)

    def visit_absent_parameters(self) -> None:
        """Observe the parameters that have a gradient in one run only."""
        if not self._notices_absence:
            return
        ours, theirs = (
            {
                (call.module, leaf.path): leaf
                for call in side.dump.calls
                if call.kind == "parameters_grad"
                for leaf in call.leaves
            }
            for side in self._sides
        )
        for call in reversed(self._pairing.target.calls):
            if call.kind == "module" and call in self._pairing.partner:
                for subject, other in self._pairing.leaves(call):
                    if subject.section == "parameters":
                        found = ours.pop((call.module, subject.label), None)
                        other_found = theirs.pop((other.call.module, other.label), None)
                        present = found or other_found
                        if not (found and other_found) and present and present.is_tensor and present.norm:
                            self._observe_parameter((found, other_found, subject), call)

    def _observe_parameter(self, gradients: tuple[Leaf | None, Leaf | None, Leaf], call: Call) -> None:
        value = value_of(gradients[2])
        if upstream := self._shares[0].get(value):
            seen = self._observe(list(upstream), gradients, call, call, "weight gradient", self._incoming[value])
            seen.role = "weight gradient"
            self._forward.gradients.add([seen])

    def _pass_to_parameters(self, call: Call, inner: Scope, norm: float) -> None:
        for leaf in call.tensors("parameters"):
            value = value_of(leaf)
            self._incoming[value] = max(self._incoming[value], norm)
            if not (self._pairing.target.sees_every_op and self._shares[0].get(value)):
                self._shares[0][value].append(inner.node())

    def _gradients(self, call: Call, other: Call) -> tuple[list[_Gradients], list[_Gradients]]:
        """The incoming and the outgoing gradients of a pair of calls, those that one run lacks included."""
        subjects = {leaf.path: leaf for leaf in call.leaves}
        found: dict[str, list[_Gradients]] = {"input": [], "output": []}
        paired: set[Leaf] = set()
        for record in call.backward:
            for leaf, partner in self._pairing.leaves(record) if record in self._pairing.partner else ():
                if leaf.is_tensor:
                    found[leaf.section].append((leaf, partner, subjects.get(gradient_of(leaf) or "")))
                    paired.update((leaf, partner))
        lone = [leaf for records in (call.backward, other.backward) for record in records[:1] for leaf in record.leaves]
        if self._notices_absence and len(paired) < len(lone) and not any(map(_is_replaced, (call, other))):
            forward = self._pairing.leaves(call)
            ours, theirs = {leaf.path: leaf for leaf, _ in forward}, {partner.path: leaf for leaf, partner in forward}
            for leaf in lone:
                is_ours = leaf.call in call.backward
                subject = (ours if is_ours else theirs).get(gradient_of(leaf) or "")
                if leaf not in paired and subject is not None and leaf.is_tensor and leaf.norm:
                    found[leaf.section].append((leaf, None, subject) if is_ours else (None, leaf, subject))
        if call.kind == "module" and len(outputs := call.tensors("output")) > 1:
            # What is handed on beside the result, such as a position bias, has the gradient of all its users.
            handed_on = set(map(value_of, outputs)).intersection(map(value_of, call.tensors(*INPUTS)))
            for section, gradients in found.items():
                found[section] = [one for one in gradients if one[2] is None or value_of(one[2]) not in handed_on]
        return found["input"], found["output"]

    def _subject_values(self, gradients: _Gradients) -> list[Hashable]:
        """The forward value that the gradients belong to, in each run; empty if the dumps do not say."""
        subject = gradients[2]
        if subject is None:
            return []
        seen = self._forward.at.get(subject)
        return [value_of(subject)] + ([value_of(seen.golden)] if seen and seen.golden else [])

    def _arriving(self, gradients: _Gradients, scope: Scope) -> list[Node]:
        values = self._subject_values(gradients)
        self._pull_golden(values[1:], scope)
        upstream = [node for shares, value in zip(self._shares, values) for node in shares.get(value, ())]
        if not upstream or not all(side.sees_every_op for side in self._sides):
            upstream.append(scope.node())
        return list(dict.fromkeys(upstream))

    def _share(self, gradients: _Gradients, seen: Node) -> None:
        for shares, value in zip(self._shares, self._subject_values(gradients)):
            shares[value].append(seen)

    def _pull_golden(self, values: list[Hashable], scope: Scope) -> None:
        """Bring in the gradients that reach golden values through calls without partners."""
        pending, order = list(values), []
        while pending:
            for call in self._golden_users.pop(pending.pop(), ()):
                if call in self._golden_left:
                    self._golden_left.remove(call)
                    order.append(call)
                    pending += [value_of(leaf) for leaf in call.tensors("output")]
        for call in sorted(order, key=lambda call: -call.index):
            self._pass_through(1, call, scope)

    def _pass_through(self, which: int, call: Call, scope: Scope) -> None:
        """A call without a partner hands on the error of its incoming gradients, and that of its forward values."""
        if not call.backward:
            return
        shares, flow = self._shares[which], self._forward.flows[which]
        record = call.backward[0]
        upstream = [node for leaf in call.tensors("output") for node in shares.get(value_of(leaf), ())]
        upstream = upstream or [scope.node()]
        upstream += [node for leaf in call.leaves if leaf.is_tensor and (node := flow.nodes.get(value_of(leaf)))]
        incoming = max((leaf.norm for leaf in record.tensors("input")), default=0.0)
        norms = {gradient_of(leaf): leaf.norm for leaf in record.tensors("output")}
        for leaf in call.tensors("input", "kwargs", "parameters"):
            node = Node(upstream, lone=call, op=flow.side.op(call), opaque=call.kind != "api" and not is_idle(call))
            if leaf.path in norms:
                magnification = backward_magnification(flow.side, call, leaf, incoming, norms[leaf.path])
                node.level = max(node.level, self._forward.tolerance.roundoff) * magnification
            if leaf.path in norms or leaf.section == "parameters":
                shares[value_of(leaf)].append(node)

    def _observe(
        self,
        upstream: list[Node],
        gradients: _Gradients,
        call: Call,
        scope: Call | None,
        role: Role,
        incoming: float = 0.0,
    ) -> Observation:
        leaf, other, subject = gradients
        key = (value_of(leaf), value_of(other)) if leaf and other else None
        seen = self._known.get(key) if key else None
        if seen is None:
            difference = self._forward.ruler.measure(leaf, other, self.loss_scale) if leaf and other else _MISSING
            seen = Observation(upstream, leaf, other, difference, call, scope, "backward", role)
            seen.subject = subject
            forward = self._forward.at.get(subject) if subject else None
            seen.of_weight = role == "weight gradient" or (forward is not None and forward.role in ("weight", "state"))
            magnification = 1.0
            if leaf and other and incoming and (seen.has_grown or (seen.error and seen.of_weight)):
                norm = max(leaf.norm / self.loss_scale, other.norm)
                magnification = backward_magnification(self._sides[0], call, subject, incoming, norm)
            self._forward.tolerance.judge(seen, magnification)
            self._forward.observations.append(seen)
            if key:
                self._known[key] = seen
        if leaf is not None:
            self._forward.at[leaf] = seen
        return seen


def _is_replaced(call: Call) -> bool:
    """Whether a custom function around the call supplies the gradient in its place."""
    return not call.backward and any(outer.kind == "api" for outer in call.ancestors())
