"""Follow the forward pass of both runs together, and observe each pair of values where it first appears."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence

from msprobe_core.compare.graph.nodes import (
    UNMEASURED,
    Graph,
    Node,
    Observation,
    Phase,
    Role,
    Scope,
    Unpaired,
    Unrecorded,
)
from msprobe_core.compare.graph.overwritten import overwrites, overwritten
from msprobe_core.compare.measure.ruler import plain_error
from msprobe_core.compare.pair.ends import is_used_later
from msprobe_core.compare.pair.estimate import Difference
from msprobe_core.compare.pair.run import INPUTS, RESULTS, STATE, value_of
from msprobe_core.dump.records import Call, Leaf


class ForwardPass:
    def __init__(self, graph: Graph, as_loaded: bool) -> None:
        """`as_loaded` says that no optimizer has touched the weights before this step."""
        self._graph, self._pairing, self._as_loaded = graph, graph.pairing, as_loaded
        self._known: dict[tuple[Hashable, Hashable], Observation] = {}
        self._weights_read: dict[str, set[str]] = defaultdict(set)
        self._overwritten = overwritten(graph.pairing.target)

    def visit(self, call: Call, scope: Scope) -> None:
        """Observe a target call and all inside it."""
        children = self._pairing.target.children.get(call, ())
        if call not in self._pairing.partner:
            for child in children:
                self.visit(child, scope)
            return
        paired = self._pairing.leaves(call)
        pairs = [pair for pair in paired if pair[0].is_tensor and pair[0] not in self._overwritten]
        if self._overwritten and call.leaves and call.leaves[-1] in self._overwritten:
            return
        given: list[Node] = [
            self._input(call, leaf, other, scope) for leaf, other in pairs if leaf.section not in RESULTS
        ]
        if not len(paired) == len(call.leaves) == len(self._pairing.partner[call].leaves):
            given += self._unpaired_inputs(call, pairs, scope)
        inner = None
        if children or call.kind != "api":
            inner = self._graph.scopes[call] = Scope(self._graph, call)
            inner.add(given if pairs else [scope.node()])
            if rerouted := self._rerouted(children):
                inner.node(rerouted)
            for child in children:
                self.visit(child, inner)
        made = [self._output(call, leaf, other, given, inner) for leaf, other in pairs if leaf.section in RESULTS]
        if inner is not None and call.parent is None and not call.module:
            self._visit_returned(call, inner)
        scope.add([*given, *made] if pairs or inner is None else self._handed_out(call, inner))

    def visit_end(self, leaf: Leaf, other: Leaf, scope: Scope) -> None:
        """Observe two values that the runs end in."""
        self._graph.ends.append(
            self._observe(self._sources(leaf, other, scope), leaf, other, leaf.call, None, "passed")
        )

    def _visit_returned(self, call: Call, inner: Scope) -> None:
        """What the program gets from its model must have the same shapes and plain values, too."""
        for leaf, other in self._pairing.leaves(call):
            if leaf.section != "output" or (leaf.plain == other.plain and leaf.shape == other.shape):
                continue
            if leaf.is_tensor:
                is_used = any(map(is_used_later, self._pairing.sides, (leaf, other)))
                difference = Difference(float(leaf.size > 1 and not is_used), "statistics", "shape")
            else:
                difference = Difference(plain_error(leaf, other), "tensors")
            if difference.error:
                upstream = [self._graph.at[leaf] if leaf.is_tensor else inner.node()]
                self._graph.ends.append(Observation(upstream, leaf, other, difference, call, call, "forward", "passed"))
                self._graph.add(self._graph.ends[-1])

    def _handed_out(self, module: Call, inner: Scope) -> list[Node]:
        """What a module without recorded tensors returns. Two spellings differ inside it, and that must stay there."""
        side, at = self._pairing.target, self._graph.at
        outputs = side.last_inside(module).tensors("output") if side.sees_every_op else []
        return [at[leaf] for leaf in outputs if leaf in at] if outputs else [inner.node()]

    def _unpaired_inputs(self, call: Call, pairs: list[tuple[Leaf, Leaf]], scope: Scope) -> list[Node]:
        """Those of either run, such as a mask that the other run gives in another form."""
        calls = call, self._pairing.partner[call]
        paired = {leaf for pair in pairs for leaf in pair}
        return [
            self._source(which, leaf, scope)
            for which, side in enumerate((self._pairing.target, self._pairing.golden))
            for leaf in calls[which].tensors(*INPUTS)
            if leaf not in paired and value_of(leaf) in side.producers
        ]

    def _rerouted(self, children: Sequence[Call]) -> float:
        """The share of rows by which layers of one class, such as experts, get more or fewer than their partners."""
        if self._pairing.target.sees_every_op:
            return 0.0
        classes = Counter(child.op for child in children)
        shapes = [
            (leaf.shape, other.shape)
            for child in children
            if classes[child.op] > 1 and child in self._pairing.partner
            for leaf, other in self._pairing.leaves(child)[:1]
            if leaf.shape and other.shape and leaf.shape[1:] == other.shape[1:]
        ]
        return sum(abs(a[0] - b[0]) for a, b in shapes) / (sum(a[0] + b[0] for a, b in shapes) or 1)

    def _input(self, call: Call, leaf: Leaf, other: Leaf, scope: Scope) -> Observation:
        found = self._known.get((value_of(leaf), value_of(other)))
        if found is None and self._pairing.target.is_weight(leaf):
            labels = self._weights_read[call.module]
            is_fresh = self._as_loaded and (call.kind == "api" or leaf.label not in labels)
            labels.add(leaf.label)
            found = self._observe([], leaf, other, call, call, "weight" if is_fresh else "state")
        elif found is None:
            upstream = self._sources(leaf, other, scope)
            if scope.call is None and call.kind == "api" and any(type(node) is Unrecorded for node in upstream):
                upstream.append(self._graph.gradients.node())
            found = self._observe(upstream, leaf, other, call, scope.call, "passed")
        self._graph.at[leaf] = found
        return found

    def _output(self, call: Call, leaf: Leaf, other: Leaf, given: list[Node], inner: Scope | None) -> Observation:
        found = self._known.get((value_of(leaf), value_of(other)))
        if found is None:
            side = self._pairing.target
            made = side.producers.get(value_of(leaf))
            is_own = made is None or made.call is call
            if inner is None:
                upstream = given
            elif not is_own:
                upstream = self._sources(leaf, other, inner)
            else:
                upstream = [inner.node()]
                upstream += [self._source(1, other, inner)] if self._pairing.golden.sees_every_op else []
            role: Role = "output" if inner is None or (is_own and call not in side.children) else "passed"
            found = self._observe(upstream, leaf, other, call, call, role)
        self._graph.at[leaf] = found
        return found

    def _sources(self, leaf: Leaf, other: Leaf, scope: Scope) -> list[Node]:
        return list(dict.fromkeys((self._source(0, leaf, scope), self._source(1, other, scope))))

    def _source(self, which: int, leaf: Leaf, scope: Scope) -> Node:
        """The node of a value of the target (0) or the golden run (1), through the unpaired calls that computed it."""
        side, nodes = (self._pairing.target, self._pairing.golden)[which], self._graph.values[which]
        pending, expanded = [value_of(leaf)], set()
        while pending:
            value = pending.pop()
            if value in nodes or (made := side.producers.get(value)) is None:
                continue
            inputs = [value_of(given) for given in made.call.tensors(*INPUTS, *STATE)]
            if overwrites(side, made.call):
                del inputs[:1]
            if value not in expanded:
                expanded.add(value)
                pending += [value, *(given for given in inputs if given not in expanded)]
                continue
            upstream = [nodes[given] for given in inputs if given in nodes]
            if len(upstream) < len(inputs) or made.call.kind != "api":
                upstream.append(scope.node())
            nodes[value] = self._graph.add(Unpaired(upstream, made, in_target=which == 0))
        return nodes.get(value_of(leaf)) or scope.node()

    def _observe(
        self, upstream: list[Node], leaf: Leaf, other: Leaf, call: Call, scope: Call | None, role: Role
    ) -> Observation:
        phase: Phase = "optimizer" if call.form.region else "backward" if call.is_backward else "forward"
        made = Observation(upstream, leaf, other, UNMEASURED, call, scope, phase, role)
        self._graph.observe(made)
        values = value_of(leaf), value_of(other)
        self._known[values] = made
        for nodes, value in zip(self._graph.values, values):
            if type(known := nodes.get(value)) is Observation:
                self._graph.measure()  # a value that is paired twice hands on the error of its better pair
            if type(known) is not Observation or made.error < known.error:
                nodes[value] = made
        return made
