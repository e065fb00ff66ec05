"""The graph that blame works on: each pair of values, its error, and the earlier pairs that it was computed from."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator, Sequence
from typing import Literal, NamedTuple

from msgspec import Struct
from msgspec.structs import asdict

from msprobe_core.compare.graph.loss_scale import carried_scale
from msprobe_core.compare.graph.update_ops import update_ops
from msprobe_core.compare.measure.ruler import Pair, Ruler
from msprobe_core.compare.pair.estimate import Difference
from msprobe_core.compare.pair.pairing import Pairing
from msprobe_core.dump.records import Call, Leaf

Phase = Literal["forward", "backward", "optimizer"]
Role = Literal["output", "passed", "weight", "state", "weight gradient", "recomputed"]
"""`output`: made by the call where it is observed. `passed`: made somewhere between paired calls. `weight`: a parameter
or buffer as it was loaded. `state`: one that training may have changed. `recomputed`: made again for the gradients."""

_LONGEST_GAP = 200  # unpaired calls that are looked at before one value, which keeps the time linear
_MOST_UNMEASURED = 4096
UNMEASURED = Difference(1.0, "statistics", "shape")
"""That of a value which one run lacks, and of any other until it is measured."""


class Terms(Struct, frozen=True, gc=False):
    """The parts of a value's bound, each relative to its norm."""

    inherited: float = 0.0
    rounding: float = 0.0
    cancellation: float = 0.0
    """What is added to both because the terms of a sum are larger than the sum, or a function is steep."""
    jump: float = 0.0
    underflow: float = 0.0
    """From terms that are too small to register: beside the dtype's range, or beside a running sum."""
    quantisation: float = 0.0
    """From the grids of the call's weight, input and output."""
    measured: float = 0.0
    """What a second golden run or a reference shows. It stands in place of the others, or beside them."""

    def named(self) -> dict[str, float]:
        """Those that are not 0. No error exceeds 2."""
        return {name: min(term, 2.0) for name, term in asdict(self).items() if term}

    @property
    def smooth(self) -> float:
        """The bound for a function without jumps."""
        return self.inherited + self.rounding + self.cancellation + self.underflow + self.quantisation


_NO_TERMS = Terms()


class Departure(NamedTuple):
    """A part of an error that rounding does not explain, though the error as a whole may be within its bound."""

    kind: str
    """A common `factor`, a common `offset`, another `extreme` element, or a `range` that the op cannot give."""
    size: float
    bound: float


class Node:
    """A point of the dataflow. `predict.error_model` fills in its errors."""

    __slots__ = (
        "bias",
        "carried",
        "downstream",
        "drift",
        "follows_jump",
        "inherited",
        "magnified",
        "row_error",
        "row_peak",
        "upstream",
    )

    def __init__(self, upstream: Sequence[Node]) -> None:
        self.upstream = tuple(upstream)
        self.downstream: Sequence[Node] = ()
        for node in upstream:
            if not (later := node.downstream):  # most have one, and a list for it takes twice the memory
                node.downstream = (self,)
            elif isinstance(later, list):
                later.append(self)
            else:
                node.downstream = [*later, self]
        self.inherited = 0.0
        """The largest error among the values that it is computed from."""
        self.carried = 0.0
        """The error that it hands on."""
        self.drift = 0.0
        """The largest rounding error on the way here. One large element can hide that for a while."""
        self.magnified = 0.0
        """The largest error on the way here that a cancellation or a jump explains."""
        self.follows_jump = False
        """Whether single elements on the way here may have fallen on the other side of a jump, or of a tie."""
        self.bias = 0.0
        """The part of the error that it hands on which is a common factor or offset."""
        self.row_error = self.row_peak = 0.0
        """The errors that it hands on in a typical row, and in its worst."""

    def inherit(self) -> None:
        """Take the largest of each kind of error from the values that it is computed from."""
        for source in self.upstream:
            if source.carried > self.inherited:
                self.inherited = source.carried
            if source.drift > self.drift:
                self.drift = source.drift
            if source.magnified > self.magnified:
                self.magnified = source.magnified
            if source.bias > self.bias:
                self.bias = source.bias
            if source.row_error > self.row_error:
                self.row_error = source.row_error
            if source.row_peak > self.row_peak:
                self.row_peak = source.row_peak
            self.follows_jump |= source.follows_jump
        self.carried = self.inherited


class Unrecorded(Node):
    """Code that was not recorded. It may have used any value that its module had in hand."""

    __slots__ = ("rerouted",)

    def __init__(self, upstream: Sequence[Node], rerouted: float = 0.0) -> None:
        super().__init__(upstream)
        self.rerouted = rerouted
        """The share of the rows that it sends to other layers in the two runs."""


class Unpaired(Node):
    """A value, or its gradient, that a call without a partner makes."""

    __slots__ = ("call", "gradient", "in_target", "leaf")

    def __init__(self, upstream: Sequence[Node], leaf: Leaf, in_target: bool, gradient: Leaf | None = None) -> None:
        super().__init__(upstream)
        self.call, self.leaf, self.in_target, self.gradient = leaf.call, leaf, in_target, gradient


class Observation(Node):
    """A value of the target run beside the same value of the golden run, where the two first appear together."""

    __slots__ = (
        "allowed", "call", "departure", "difference", "error", "golden", "is_hidden", "is_tie", "leaf", "of_weight",
        "phase", "role", "row_allowed", "scope", "subject", "target", "terms", "tolerated",
    )  # fmt: skip

    def __init__(
        self,
        upstream: Sequence[Node],
        target: Leaf | None,
        golden: Leaf | None,
        difference: Difference,
        call: Call,
        scope: Call | None,
        phase: Phase,
        role: Role,
    ) -> None:
        Node.__init__(self, upstream)
        self.target, self.golden = target, golden
        """One is None for a gradient that a run lacks."""
        self.leaf: Leaf = target or golden  # type: ignore[assignment]
        self.difference, self.error = difference, difference.error
        self.call = call
        """The target's forward call at which it is observed."""
        self.scope = scope
        """The target's module whose code made the value; None outside every module."""
        self.phase, self.role = phase, role
        self.subject: Leaf | None = None
        """For a gradient, the target's forward tensor that it belongs to."""
        self.of_weight = False
        """Whether it is the gradient of a parameter, or one call's share of that."""
        self.terms = _NO_TERMS
        self.departure: Departure | None = None
        self.tolerated = 0.0
        """The bound for a well-conditioned call."""
        self.allowed = 0.0
        """The bound for this call, with its cancellation and its jumps."""
        self.row_allowed = math.inf
        """The bound for its worst row."""
        self.is_tie = False
        """Whether it differs because scores that tie, or values at a threshold, fell the other way."""
        self.is_hidden = False
        """Whether its error says little: its elements are in another layout, unknown, or mixed with padding."""

    @property
    def worst_row(self) -> float:
        return self.difference.rows.worst if self.difference.rows else 0.0

    @property
    def has_other_shape(self) -> bool:
        """Whether both runs have it, and the two cannot be subtracted."""
        return self.difference.relation == "shape" and self.target is not None and self.golden is not None

    @property
    def is_suspect(self) -> bool:
        return self.is_beyond_bound or self.worst_row > self.row_allowed

    @property
    def is_beyond_bound(self) -> bool:
        """As a whole, in its size or in its direction."""
        return self.error > self.allowed or self.departure is not None

    def set_terms(self, terms: Terms, are_noise: bool = False) -> None:
        """Terms that are known to be independent noise add in squares."""
        self.terms = terms
        smooth = terms.smooth
        if are_noise:
            smooth = math.hypot(terms.inherited + terms.cancellation, terms.rounding, terms.quantisation)
            smooth += terms.underflow
        self.tolerated = min(smooth, terms.inherited + terms.rounding + terms.underflow + terms.quantisation)
        self.allowed = max(smooth, terms.jump)

    def gap(self) -> list[Node]:
        """The unpaired calls and unrecorded code between it and the nearest observations before it, nearest first."""
        nodes = [node for node in self.upstream if type(node) is not Observation]
        if not nodes:
            return nodes
        known = set(nodes)
        for node in nodes:
            if type(node) is Unpaired and len(nodes) < _LONGEST_GAP:
                nodes += (fresh := [up for up in node.upstream if type(up) is not Observation and up not in known])
                known.update(fresh)
        return nodes

    def operands(self, gap: Sequence[Node]) -> Iterator[Observation]:
        """The nearest measured values that it is computed from, given its `gap`."""
        return (up for node in (self, *gap) for up in node.upstream if isinstance(up, Observation))


class Graph:
    def __init__(self, pairing: Pairing, ruler: Ruler) -> None:
        self.pairing, self.ruler = pairing, ruler
        self.sees_every_op = all(side.sees_every_op for side in pairing.sides)
        self.nodes: list[Node] = []
        """Each after all that it was computed from."""
        self.observations: list[Observation] = []
        """In the order in which the target run made them."""
        self.at: dict[Leaf, Observation] = {}
        """The observation of each paired tensor of the target run."""
        self.values: tuple[dict[Hashable, Node], dict[Hashable, Node]] = {}, {}
        """The node of each forward value of the target, and of the golden run."""
        self.scopes: dict[Call | None, Scope] = {None: Scope(self, None)}
        self.gradients = Scope(self, None)
        """The parameters' gradients so far, which calls outside the model may go on to use."""
        self.weight_gradients: dict[Observation, Leaf] = {}
        """Each gradient that was accumulated into a parameter, with that parameter."""
        self.ends: list[Observation] = []
        """The values in which the runs end, where no pair of calls makes them."""
        self.loss_scale = 1.0
        """The factor by which loss scaling makes the target's gradients exceed the golden ones."""
        self.update_ops = update_ops(pairing)
        self.scaling_calls: set[Call] = set()
        """The ops outside the model that apply or remove the loss scale, whose constants differ for that reason."""
        self._unmeasured: dict[Observation, Pair] = {}

    def observe(self, made: Observation, scale: float = 1.0) -> None:
        """Add one whose difference `measure` will fill in. `scale` divides the target's value."""
        assert made.target and made.golden
        call = made.call
        if self.loss_scale != 1 and call.kind == "api" and call.parent is None and not call.module:
            if made.phase != "backward" or made.leaf.size == 1:
                scale = carried_scale(made.target, made.golden, self.loss_scale, scale)
            if made.phase != "backward" and scale != 1:
                self.scaling_calls.add(call)
        self._unmeasured[made] = made.target, made.golden, scale
        self.nodes.append(made)
        self.observations.append(made)
        if len(self._unmeasured) == _MOST_UNMEASURED:
            self.measure()

    def measure(self) -> None:
        """Many values are measured in far less time together than one by one."""
        for made, difference in zip(self._unmeasured, self.ruler.measure_all(self._unmeasured.values())):
            made.difference, made.error = difference, difference.error
        self._unmeasured.clear()

    def add(self, node: Node) -> Node:
        self.nodes.append(node)
        if isinstance(node, Observation):
            self.observations.append(node)
        return node


class Scope:
    """All that a module's own code has had in hand so far: a value of unknown origin can come from any of it."""

    def __init__(self, graph: Graph, call: Call | None) -> None:
        self.call = call
        self._graph = graph
        self._nodes: list[Node] = []

    def add(self, nodes: Sequence[Node]) -> None:
        self._nodes += nodes

    def node(self, rerouted: float = 0.0) -> Node:
        if len(self._nodes) != 1 or type(self._nodes[0]) is not Unrecorded or rerouted:
            self._nodes = [self._graph.add(Unrecorded(self._nodes, rerouted))]
        return self._nodes[0]
