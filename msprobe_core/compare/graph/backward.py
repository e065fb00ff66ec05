"""Follow the backward pass of both runs: the forward tree in reverse, with gradients for values."""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence

from msgspec import Struct

from msprobe_core.compare.graph.nodes import UNMEASURED, Graph, Node, Observation, Role, Scope, Unpaired
from msprobe_core.compare.pair.leaves import gradient_of
from msprobe_core.compare.pair.run import INPUTS, Side, is_idle, value_of
from msprobe_core.dump.records import Call, Leaf
from msprobe_core.ops.traits import Trait

_LINEAR = Trait.REARRANGING | Trait.CAST | Trait.ADDITIVE | Trait.REDUCING
"""Their gradients depend on no float of the forward pass."""


class _Gradients(Struct):
    target: Leaf | None
    golden: Leaf | None
    subject: Leaf | None
    """The target's forward tensor that they belong to; mindstudio-probe's dumps do not say."""
    key: Hashable = None
    """Equal wherever the same two gradients stand; None if a run lacks its one."""

    def __post_init__(self) -> None:
        if self.target and self.golden:
            self.key = value_of(self.target), value_of(self.golden)


class BackwardPass:
    def __init__(self, graph: Graph) -> None:
        self._graph, self._pairing = graph, graph.pairing
        self._sides, golden = graph.pairing.sides, graph.pairing.golden
        self._sees_every_gradient = all(side.sees_every_gradient for side in self._sides)
        self._notices_absence = all(side.is_whole and side.dump.header.format for side in self._sides)
        self._has_flow = all(any(call.backward for call in side.calls) for side in self._sides)
        """False if a run has the gradients of its weights only."""
        self._shares: tuple[dict[Hashable, list[Node]], ...] = (defaultdict(list), defaultdict(list))
        """For each run, by forward value: the nodes of the gradients that its users sent back."""
        self._summed: dict[Hashable, list[Node]] = {}
        """By weight, the shares in its latest gradient. They are no part of the next micro-batch's."""
        self._known: dict[Hashable, Observation] = {}
        self._recomputed: set[Call] = set()
        self._golden_left = {call for call in golden.calls if call.backward and call not in graph.pairing.reverse}
        self._golden_users: dict[Hashable, list[Call]] = defaultdict(list)
        for call in self._golden_left - golden.children.keys():
            for leaf in call.tensors(*INPUTS):
                self._golden_users[value_of(leaf)].append(call)

    def visit(self, call: Call, scope: Scope) -> None:
        """Observe the gradients of a target call and of all inside it."""
        children, other = self._pairing.target.children.get(call, ()), self._pairing.partner.get(call)
        if other is None:
            for child in reversed(children):
                self.visit(child, scope)
            if not children or call.kind == "api":
                self._pass_through(0, call, scope)
        elif is_idle(call) or is_idle(other):
            self._pull_golden(list(map(value_of, other.tensors("output"))), scope)
            self._pass_through(0, call, scope)
            self._pass_through(1, other, scope)
        else:
            self._visit_pair(call, other, scope)

    def _visit_pair(self, call: Call, other: Call, scope: Scope) -> None:
        graph, children = self._graph, self._pairing.target.children.get(call, ())
        incoming, outgoing = self._gradients(call, other)
        # A module's further outputs are often used inside it too, and then their gradients are not all incoming.
        early = self._main_output(call, incoming) if call in graph.scopes else incoming
        arrived: list[Node] = [self._observe(self._arriving(pair, scope), pair, call, scope.call) for pair in early]
        if call not in graph.scopes:
            saved = _saved(self._pairing.target, call)
            given = (*arrived, *filter(None, map(graph.at.get, saved)))
            scope.add([self._send_back(given, pair, call, "output") for pair in outgoing] or arrived)
            return
        self._hand_inwards(early, arrived)
        inner = Scope(graph, call)
        inner.add([*arrived, graph.scopes[call].node()])
        if len(early) < len(incoming) or not early:
            inner.add([scope.node()])
        for child in reversed(children):
            self.visit(child, inner)
        for pair in incoming:
            if pair not in early:
                inner.add([self._observe([*self._arriving(pair, scope), inner.node()], pair, call, call)])
        for value in map(value_of, call.tensors("parameters")):
            if not (self._pairing.target.sees_every_gradient and self._shares[0].get(value)):
                self._shares[0][value].append(inner.node())
        role: Role = "passed" if children else "output"
        sent = [
            self._send_back(self._arriving(pair, inner) if children else [inner.node()], pair, call, role)
            for pair in outgoing
        ]
        scope.add(sent or arrived or [inner.node()])

    def _hand_inwards(self, incoming: list[_Gradients], measured: list[Node]) -> None:
        """The calls without partners inside a module get its measured gradients, not the shares that led to those."""
        for gradients, node in zip(incoming, measured):
            for shares, value in zip(self._shares, self._subject_values(gradients)):
                shares[value] = [node]

    def visit_recomputations(self, now: int) -> None:
        """Gradients are computed from the second run of a call, which must repeat the first."""
        seconds = [{first: again for again, first in side.repeats.items()} for side in self._sides]
        for call in dict.fromkeys([*seconds[0], *map(self._pairing.reverse.get, seconds[1])]):
            if call is None or call.index > now or call in self._recomputed or call in self._sides[0].children:
                continue
            self._recomputed.add(call)
            if call not in self._pairing.partner:
                continue
            for first in self._pairing.leaves(call):
                leaf, other = (_again(tensor, runs.get(tensor.call)) for tensor, runs in zip(first, seconds))
                if (leaf, other) != first and first[0] in self._graph.at:
                    made = leaf, other, UNMEASURED, call, call
                    self._graph.observe(Observation([self._graph.at[first[0]]], *made, "backward", "recomputed"))

    def _main_output(self, call: Call, incoming: list[_Gradients]) -> list[_Gradients]:
        if len(incoming) < 2:
            return incoming
        uses = self._pairing.target.first_use
        unused = (
            pair for pair in incoming if not pair.subject or uses.get(value_of(pair.subject), math.inf) > call.index
        )
        main = next(unused, incoming[0])
        return [pair for pair in incoming if pair.subject is main.subject]

    def visit_parameters(self, record: Call) -> None:
        """Observe a `parameters_grad` record, after the calls that it comes from."""
        call = self._pairing.target.repeats.get(record.forward, record.forward) if record.forward else None
        if call is not None and record in self._pairing.partner:
            parameters = {leaf.label: leaf for leaf in call.tensors("parameters")}
            for leaf, other in self._pairing.leaves(record):
                if leaf.is_tensor and leaf.path in parameters:
                    self._observe_parameter(leaf, other, parameters[leaf.path], call)

    def visit_absent_parameters(self) -> None:
        """Observe the parameters that have a gradient in one run only."""
        if not self._notices_absence:
            return
        ours, theirs = (_by_parameter(side.dump.calls) for side in self._sides)
        if self._pairing.has_updates and not (ours and theirs):
            return  # `autograd.grad` accumulates into no parameter, and the update is judged instead
        for call in reversed(self._pairing.target.calls):
            if call.kind != "module" or call not in self._pairing.partner:
                continue
            for subject, other in self._pairing.leaves(call):
                if subject.section == "parameters":
                    found = ours.pop((call.module, subject.label), None)
                    other_found = theirs.pop((other.call.module, other.label), None)
                    if not (found and other_found) and (present := found or other_found) and present.norm:
                        self._observe_parameter(found, other_found, subject, call)

    def visit_accumulated(self) -> None:
        """Observe what the parameters hold in the end, unless an optimizer's step shows that."""
        dumps = [side.dump for side in self._sides]
        if self._pairing.has_updates or not all(dump.holds("accumulated_gradients") for dump in dumps):
            return
        ours, theirs = (_by_parameter(dump.accumulated) for dump in dumps)
        if not (ours or theirs):
            return
        last, other_last = (_by_parameter(dump.calls) for dump in dumps)
        contributions: dict[tuple[str, str], list[Observation]] = defaultdict(list)
        for made in self._graph.weight_gradients:
            if made.target and made.golden:
                contributions[made.target.call.module, made.target.path].append(made)
        lone_sums: list[Observation] = []
        for key, upstream in contributions.items():
            latest = upstream[-1]
            assert latest.golden is not None and latest.subject is not None
            other_key = latest.golden.call.module, latest.golden.path
            if key in ours or other_key in theirs:
                sums = ours.get(key, last[key]), theirs.get(other_key, other_last[other_key])
                is_lone = (key in ours) != (other_key in theirs)
                if is_lone:  # one call of zero_grad stands for all weights, so the later ones follow from the first
                    upstream += lone_sums[-1:]
                made = self._observe(upstream, _Gradients(*sums, latest.subject), latest.call, latest.call, latest.role)
                made.of_weight = True
                self._graph.weight_gradients[made] = latest.subject
                if is_lone:
                    lone_sums.append(made)

    def _observe_parameter(self, leaf: Leaf | None, other: Leaf | None, subject: Leaf, call: Call) -> None:
        weight = value_of(subject)
        if upstream := self._shares[0].pop(weight, None) or self._summed.get(weight):
            self._summed[weight] = upstream
            made = self._observe(upstream, _Gradients(leaf, other, subject), call, call, "weight gradient")
            made.of_weight = True
            self._graph.gradients.add([made])
            self._graph.weight_gradients[made] = subject

    def _gradients(self, call: Call, other: Call) -> tuple[list[_Gradients], list[_Gradients]]:
        """The incoming and the outgoing gradients of a pair of calls, those that one run lacks included."""
        subjects = {leaf.path: leaf for leaf in call.leaves}
        found: dict[str, list[_Gradients]] = {"input": [], "output": []}
        pairs = [
            (leaf, partner)
            for record in call.backward
            if record in self._pairing.partner
            for leaf, partner in self._pairing.leaves(record)
            if leaf.is_tensor and leaf.section in found
        ]
        for leaf, partner in pairs:
            found[leaf.section].append(_Gradients(leaf, partner, subjects.get(gradient_of(leaf) or "")))
        paired = set().union(*pairs)
        lone = (call.backward[0].leaves if call.backward else ()) + (other.backward[0].leaves if other.backward else ())
        has_lone = self._notices_absence and self._has_flow and len(paired) < len(lone)
        if has_lone and not any(map(_is_replaced, (call, other))):
            forward = self._pairing.leaves(call)
            ours, theirs = {leaf.path: leaf for leaf, _ in forward}, {partner.path: leaf for leaf, partner in forward}
            for leaf in lone:
                is_ours = leaf.call in call.backward
                subject = (ours if is_ours else theirs).get(gradient_of(leaf) or "")
                if leaf not in paired and subject is not None and leaf.norm and leaf.section in found:
                    found[leaf.section].append(
                        _Gradients(leaf if is_ours else None, None if is_ours else leaf, subject)
                    )
        if call.kind == "module" and len(outputs := call.tensors("output")) > 1:
            # What is handed on beside the result, such as a position bias, has the gradient of all its users.
            handed_on = set(map(value_of, outputs)).intersection(map(value_of, call.tensors(*INPUTS)))
            for section, gradients in found.items():
                found[section] = [
                    pair for pair in gradients if not pair.subject or value_of(pair.subject) not in handed_on
                ]
        return found["input"], found["output"]

    def _subject_values(self, gradients: _Gradients) -> list[Hashable]:
        """The forward value that the gradients belong to, in each run; empty if the dumps do not say."""
        if gradients.subject is None:
            return []
        forward = self._graph.at.get(gradients.subject)
        value = value_of(gradients.subject)
        return [value, value_of(forward.golden)] if forward and forward.golden else [value]

    def _arriving(self, gradients: _Gradients, scope: Scope) -> list[Node]:
        if gradients.key in self._known:
            return []  # it has been observed, and its sources may be thousands
        values = self._subject_values(gradients)
        if self._golden_users:
            self._pull_golden(values[1:], scope)
        upstream = [node for shares, value in zip(self._shares, values) for node in shares.get(value, ())]
        if not upstream or not self._sees_every_gradient:
            upstream.append(scope.node())
        return list(dict.fromkeys(upstream))

    def _send_back(self, upstream: Sequence[Node], gradients: _Gradients, call: Call, role: Role) -> Node:
        made = self._observe(upstream, gradients, call, call, role)
        for shares, value in zip(self._shares, self._subject_values(gradients)):
            shares[value].append(made)
        return made

    def _pull_golden(self, values: list[Hashable], scope: Scope) -> None:
        """Bring in the gradients that reach golden values through calls without partners."""
        pending, order = list(values), []
        while pending:
            for call in self._golden_users.pop(pending.pop(), ()):
                if call in self._golden_left:
                    self._golden_left.remove(call)
                    order.append(call)
                    pending += map(value_of, call.tensors("output"))
        for call in sorted(order, key=lambda call: -call.index):
            self._pass_through(1, call, scope)

    def _pass_through(self, which: int, call: Call, scope: Scope) -> None:
        """A call without a partner hands on the error of its incoming gradients, and that of its forward values."""
        if not call.backward:
            return
        shares, values = self._shares[which], self._graph.values[which]
        upstream = [node for leaf in call.tensors("output") for node in shares.get(value_of(leaf), ())]
        upstream = upstream or [scope.node()]
        saved = _saved(self._sides[which], call)
        upstream += [node for leaf in saved if leaf.is_tensor and (node := values.get(value_of(leaf)))]
        sent = {gradient_of(leaf): leaf for leaf in call.backward[0].tensors("output")}
        for leaf in call.tensors(*INPUTS, "parameters"):
            if leaf.path in sent or leaf.section == "parameters":
                shares[value_of(leaf)].append(
                    self._graph.add(Unpaired(upstream, leaf, which == 0, sent.get(leaf.path)))
                )

    def _observe(
        self, upstream: Sequence[Node], gradients: _Gradients, call: Call, scope: Call | None, role: Role = "passed"
    ) -> Observation:
        graph, leaf, subject, key = self._graph, gradients.target, gradients.subject, gradients.key
        found = self._known.get(key)
        if found is None:
            found = Observation(upstream, leaf, gradients.golden, UNMEASURED, call, scope, "backward", role)
            forward = graph.at.get(subject) if subject else None
            found.subject, found.of_weight = subject, forward is not None and forward.role in ("weight", "state")
            if key is None:
                graph.add(found)
            else:
                graph.observe(found, graph.loss_scale)
                self._known[key] = found
        if leaf is not None:
            graph.at[leaf] = found
        return found


def _by_parameter(calls: list[Call]) -> dict[tuple[str, str], Leaf]:
    """The latest gradient of each parameter, by its module and its name."""
    return {(call.module, leaf.path): leaf for call in calls if call.kind == "parameters_grad" for leaf in call.leaves}


def _saved(side: Side, call: Call) -> list[Leaf]:
    """The forward tensors that a call's gradients depend on."""
    is_linear = bool(side.traits(call) & _LINEAR)
    return [leaf for leaf in call.leaves if leaf.is_tensor and not (is_linear and leaf.is_float)]


def _again(first: Leaf, second: Call | None) -> Leaf:
    """An output as the second run of its call gave it, if that is another value."""
    outputs = second.tensors("output") if second else []
    again = next((leaf for leaf in outputs if leaf.path == first.path), first)
    return first if (again.fingerprint, again.norm) == (first.fingerprint, first.norm) else again


def _is_replaced(call: Call) -> bool:
    """Whether a custom function around the call supplies the gradient in its place."""
    return not call.backward and any(outer.kind == "api" for outer in call.ancestors())
