"""Follow the forward pass of both runs together, and observe each pair of values where it first appears."""

from collections import defaultdict
from collections.abc import Hashable

from msprobe_core.compare.graph.conditioning import forward_magnification
from msprobe_core.compare.graph.nodes import Node, Observation, Phase, Role
from msprobe_core.compare.graph.tolerance import Tolerance, unjudged
from msprobe_core.compare.measure.ruler import Ruler
from msprobe_core.compare.pair.pairing import Pairing
from msprobe_core.compare.pair.run import INPUTS, RESULTS, STATE, Side, value_of
from msprobe_core.dump.records import Call, Leaf
from msprobe_core.ops.traits import Trait, traits_of


class Scope:
    """All that a module's own code has had in hand so far: a value of unknown origin can come from any of it."""

    def __init__(self, call: Call | None) -> None:
        self.call = call
        self._nodes: list[Node] = []

    def add(self, nodes: list[Node]) -> None:
        self._nodes += nodes

    def node(self) -> Node:
        if len(self._nodes) != 1 or not self._nodes[0].opaque:
            self._nodes = [Node(self._nodes, opaque=True)]
        node = self._nodes[0]
        self._nodes = [node]
        return node


class Flow:
    """The nodes of one run's values."""

    def __init__(self, side: Side) -> None:
        self.side = side
        self.nodes: dict[Hashable, Node] = {}

    def source(self, leaf: Leaf, scope: Scope) -> Node:
        """The node of a value, through any calls without partners that computed it."""
        producers, nodes = self.side.producers, self.nodes
        pending = [value_of(leaf)]
        wanted, expanded = pending[0], set()
        while pending:
            value = pending.pop()
            if value in nodes or value not in producers:
                continue
            made = producers[value]
            inputs = [value_of(given) for given in made.call.tensors(*INPUTS, *STATE)]
            if made.call.op.endswith("_") and Trait.OVERWRITING in traits_of(self.side.op(made.call)):
                del inputs[:1]
            if value not in expanded:
                expanded.add(value)
                pending += [value, *(given for given in inputs if given not in expanded)]
                continue
            upstream = [nodes[given] for given in inputs if given in nodes]
            if len(upstream) < len(inputs) or made.call.kind != "api":
                upstream.append(scope.node())
            node = nodes[value] = Node(upstream, lone=made.call, op=self.side.op(made.call))
            node.level *= min(forward_magnification(self.side, made.call, made), 1e12)
            if Trait.UNINITIALISED in traits_of(node.op):
                node.level = 1.0
        return nodes.get(wanted) or scope.node()


class ForwardTrace:
    def __init__(self, pairing: Pairing, ruler: Ruler, tolerance: Tolerance, as_loaded: bool) -> None:
        self.pairing, self.ruler, self.tolerance = pairing, ruler, tolerance
        self.observations: list[Observation] = []
        """In the order in which the target run made them."""
        self.at: dict[Leaf, Observation] = {}
        """The observation of each paired tensor of the target run."""
        self.scopes: dict[Call | None, Scope] = {None: Scope(None)}
        self.flows = Flow(pairing.target), Flow(pairing.golden)
        self.gradients = Scope(None)
        """The parameters' gradients so far, which calls outside the model may go on to use."""
        self._known: dict[tuple[Hashable, Hashable], Observation] = {}
        self._as_loaded = as_loaded
        self._state_seen: dict[str, set[str]] = defaultdict(set)

    def visit(self, call: Call, scope: Scope) -> None:
        """Observe a target call and all inside it."""
        children = self.pairing.target.children.get(call, ())
        if call not in self.pairing.partner:
            for child in children:
                self.visit(child, scope)
            return
        pairs = [pair for pair in self.pairing.leaves(call) if pair[0].is_tensor]
        given: list[Node] = [
            self._observe_given(call, leaf, other, scope) for leaf, other in pairs if leaf.section not in RESULTS
        ]
        given += self._unpaired_inputs(call, pairs, scope)
        inner = None
        if children or call.kind != "api":
            inner = self.scopes[call] = Scope(call)
            inner.add(given if pairs else [scope.node()])
            if self.tolerance.is_coarse and self._routes_differently(children):
                inner.add([unjudged([])])
            for child in children:
                self.visit(child, inner)
        results: list[Node] = [
            self._observe_result(call, leaf, other, given, inner) for leaf, other in pairs if leaf.section in RESULTS
        ]
        scope.add(given + results if pairs or inner is None else self._handed_out(call, inner))

    def _handed_out(self, module: Call, inner: Scope) -> list[Node]:
        """What a module without recorded tensors returns. Two spellings differ inside it, and that must stay there."""
        side = self.pairing.target
        outputs = side.last_inside(module).tensors("output") if side.sees_every_op else []
        if not outputs:
            return [inner.node()]
        return [self.at[leaf] for leaf in outputs if leaf in self.at]  # an unpaired one is observed where it is used

    def _unpaired_inputs(self, call: Call, pairs: list[tuple[Leaf, Leaf]], scope: Scope) -> list[Node]:
        if len(self.pairing.leaves(call)) == len(call.leaves):
            return []
        paired = {leaf for leaf, _ in pairs}
        known = self.flows[0].side.producers
        rest = [leaf for leaf in call.tensors(*INPUTS) if leaf not in paired and value_of(leaf) in known]
        return [self.flows[0].source(leaf, scope) for leaf in rest]

    def _routes_differently(self, children: list[Call] | tuple[()]) -> bool:
        """Whether experts got different numbers of tokens, from a choice in code that was not recorded."""
        classes = [child.op for child in children if child.kind == "module"]
        if self.pairing.target.sees_every_op or len(set(classes)) == len(classes):
            return False
        return any(
            leaf.is_tensor
            and leaf.section == "input"
            and leaf.shape != other.shape
            and leaf.shape[1:] == other.shape[1:]
            for child in children
            if child in self.pairing.partner
            for leaf, other in self.pairing.leaves(child)[:1]
        )

    def _observe_given(self, call: Call, leaf: Leaf, other: Leaf, scope: Scope) -> Observation:
        seen = self._known.get((value_of(leaf), value_of(other)))
        if seen is None:
            if self.pairing.target.is_weight(leaf):
                labels = self._state_seen[call.module]
                fresh = self._as_loaded and (call.kind == "api" or leaf.label not in labels)
                labels.add(leaf.label)
                seen = self._observe([], leaf, other, call, call, "weight" if fresh else "state")
            else:
                upstream = self._sources(leaf, other, scope)
                if scope.call is None and call.kind == "api" and any(node.opaque for node in upstream):
                    upstream.append(self.gradients.node())
                seen = self._observe(upstream, leaf, other, call, scope.call, "passed")
            self.tolerance.judge(seen)
        self.at[leaf] = seen
        return seen

    def _observe_result(self, call: Call, leaf: Leaf, other: Leaf, given: list[Node], inner: Scope | None) -> Node:
        seen = self._known.get((value_of(leaf), value_of(other)))
        if seen is None:
            side = self.pairing.target
            made = side.producers.get(value_of(leaf))
            own = inner is None or (call not in side.children and (made is None or made.call is call))
            if inner is None:
                upstream = given
            elif made is None or made.call is call:
                upstream = [inner.node()]
                if self.pairing.golden.sees_every_op:
                    upstream.append(self.flows[1].source(other, inner))
            else:
                upstream = self._sources(leaf, other, inner)
            seen = self._observe(upstream, leaf, other, call, call, "result" if own else "passed")
            self.tolerance.judge(seen, forward_magnification(side, call, leaf) if seen.has_grown else 1.0)
        self.at[leaf] = seen
        return seen

    def _sources(self, leaf: Leaf, other: Leaf, scope: Scope) -> list[Node]:
        ours, theirs = self.flows[0].source(leaf, scope), self.flows[1].source(other, scope)
        return [ours] if ours is theirs else [ours, theirs]

    def _observe(
        self, upstream: list[Node], leaf: Leaf, other: Leaf, call: Call, scope: Call | None, role: Role
    ) -> Observation:
        phase: Phase = "optimizer" if call.region else "backward" if call.is_backward else "forward"
        seen = Observation(upstream, leaf, other, self.ruler.measure(leaf, other), call, scope, phase, role)
        ours, theirs = value_of(leaf), value_of(other)
        self._known[ours, theirs] = seen
        for flow, value in zip(self.flows, (ours, theirs)):
            # A value that is paired twice hands on the error of its better pair.
            if type(known := flow.nodes.get(value)) is not Observation or seen.error < known.error:
                flow.nodes[value] = seen
        self.observations.append(seen)
        return seen
