"""Follow one difference through the dataflow, until the runs agree again on every way, or it reaches a result.

Agreement counts only if it proves that the difference was undone. A difference that has faded into the noise lasts.
"""

import heapq
from collections.abc import Container, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from msprobe_core.compare.blame.conventions import is_convention, is_written_differently, place_of
from msprobe_core.compare.blame.dilution import share_in
from msprobe_core.compare.graph.nodes import Graph, Node, Observation, Unpaired, Unrecorded
from msprobe_core.compare.pair.run import INPUTS, value_of
from msprobe_core.compare.predict import constants as c
from msprobe_core.compare.predict.precision import Precision
from msprobe_core.compare.predict.ties import is_tie
from msprobe_core.numerics.dtypes import roundoff

UNDONE = 3.0
"""An error that falls by more than this in one call, beyond what a sum dilutes, was undone there."""
_PLAINLY_UNDONE = 10.0  # behind a fault, errors fall threefold by chance; they do not fall tenfold
_ECHO_GAIN = 2.0  # on an error that joins from an earlier cause, or from weights that training has moved apart


class Question(NamedTuple):
    """A difference, and what counts as a trace of it."""

    value: Observation
    noise: float
    """The error that it would have if it were healthy."""
    by_rows: bool = False
    """Whether it is in a few rows, so that the worst row of each value is followed."""
    fades_after: int | None = 0
    """So many later values must show it before fading counts against it. None if only a result that shows it does."""
    into_gradients: bool = False
    agreeing: frozenset[Hashable] = frozenset()
    """The places at which other layers have undone such a difference."""
    is_kernels: bool = False
    """Whether the same op made it in both runs, with the same settings."""

    def error_of(self, value: Observation) -> float:
        return value.worst_row if self.by_rows else value.error


class Way(NamedTuple):
    """How the difference came to a node."""

    last: Observation
    """The latest value that showed it."""
    error: float
    """As much of its error as comes from the difference."""
    floor: float
    """The error that values on this way have without it."""
    is_convention: bool
    length: int = 0


@dataclass
class Trail:
    ways: dict[Node, Way]
    """All that the difference may have reached."""
    undone_in: list[Observation] = field(default_factory=list)
    """The values that agree again so well that they are evidence for other layers."""
    lasts: bool = False
    """Whether it reaches a result, or fades on the way to one."""
    new_differences: list[Question] = field(default_factory=list)
    """The values that differ where other layers undo it. They do not follow from it, and are suspects themselves."""
    meets_another: bool = False
    """Whether it meets another difference, which is what could undo it in code that is written alike."""


class Tracker:
    def __init__(self, graph: Graph, precision: Precision, results: Container[Node], exact: bool) -> None:
        self.graph, self.precision, self.results, self._exact = graph, precision, results, exact
        self.echoes: Mapping[Node, float] = {}
        self.harmless: set[Node] = set()
        """The differences that were undone, and the values that they reached."""
        self.proven: Container[Observation] = ()
        """The values that a setting changes."""

    def follow(self, question: Question) -> Trail:
        return _Walk(self, question).trail()

    def noise_after(self, node: Node) -> float:
        return 0.0 if self._exact else c.GAIN * c.DRIFT_SHARE * node.drift + self.precision.rounding / 2

    def is_convention(self, value: Observation) -> bool:
        return is_convention(value, self.precision.rounding)

    def users(self, node: Node) -> Sequence[Node]:
        """Where the ops that use a value are known, it goes to them and not to all the later code."""
        if not (self.graph.sees_every_op and isinstance(node, Observation) and node.phase == "forward"):
            return node.downstream
        if value_of(node.leaf) in self.graph.pairing.target.first_use:
            return [later for later in node.downstream if type(later) is not Unrecorded]
        return node.downstream

    @cached_property
    def places(self) -> dict[Node, int]:
        return {node: place for place, node in enumerate(self.graph.nodes)}

    @cached_property
    def live(self) -> set[Node]:
        """The values from which some difference, however small, leads to a result."""
        live: set[Node] = set()
        for node in reversed(self.graph.nodes):
            if isinstance(node, Observation):
                may_differ = bool(node.error) or node.is_hidden
            else:
                may_differ = type(node) is Unpaired or not self.graph.sees_every_op
            if may_differ and (node in self.results or not live.isdisjoint(node.downstream)):
                live.add(node)
        return live


class _Walk:
    """Nodes are taken in the order of the graph, so all ways into one are known before it is judged."""

    def __init__(self, tracker: Tracker, question: Question) -> None:
        self._tracker, self._question, start = tracker, question, question.value
        floor = max(min(question.noise, question.error_of(start) / 2), tracker.noise_after(start))
        self._found = Trail({start: Way(start, question.error_of(start), floor, tracker.is_convention(start))})
        self._waiting = [tracker.places[start]]
        self._sources: dict[Node, list[Node]] = {}
        self._agreeing = set(question.agreeing)
        self._undone: dict[Hashable, Observation] = {}
        """By their places, the first values whose difference was undone on at least one way."""

    def trail(self) -> Trail:
        found, start = self._found, self._question.value
        while self._waiting and not found.lasts:
            node = self._tracker.graph.nodes[heapq.heappop(self._waiting)]
            way = found.ways[start] if node is start else self._arrive(node)
            if way is None:
                continue
            found.ways[node] = way
            found.lasts = node in self._tracker.results and (node is way.last or _is_unchecked(node))
            self._go_on(node)
        return found

    def _go_on(self, node: Node) -> None:
        stays_forward = self._question.value.phase == "forward" and not self._question.into_gradients
        for later in self._tracker.users(node):
            if stays_forward and _is_gradient(later):
                continue
            if later not in self._sources:
                heapq.heappush(self._waiting, self._tracker.places[later])
            self._sources.setdefault(later, []).append(node)

    def _arrive(self, node: Node) -> Way | None:
        """The way on from a node; None if the difference ends there."""
        ways = self._found.ways
        via = max(
            self._sources[node], key=lambda up: (place_of(ways[up].last) not in self._undone, self._strength(up, node))
        )
        others = [up for up in node.upstream if up not in ways]
        way = ways[via]._replace(floor=max([ways[via].floor, *map(self._error_from, others)]))
        if not isinstance(node, Observation) or node.is_hidden:
            return way
        if self._question.by_rows and node.error and not node.worst_row:  # it has no sketch of its rows
            return way
        return self._judge(way, via, node)

    def _judge(self, way: Way, via: Node, value: Observation) -> Way | None:
        found, error = self._found, self._question.error_of(value)
        rivals = [up for up in value.operands(value.gap()) if up not in found.ways and up.error > self._noise_of(up)]
        found.meets_another |= bool(rivals)
        if error <= way.floor:
            self._end(way, via, value)
            return None
        is_convention = self._tracker.is_convention(value)
        if way.is_convention and value.is_tie and not is_convention and is_tie(self._tracker.graph, value, value.drift):
            return None  # the same scores in another order break a true tie the other way
        if self._is_doubtful(way, via, value) and self._is_likelier(rivals, value):
            return None
        if self._was_undone_before(way, via, value) and not is_convention:
            forward = self._tracker.graph.at.get(value.subject) if value.subject else None
            if forward is None or forward not in found.ways:  # else it is a gradient that differs as its value does
                found.new_differences.append(self._question._replace(value=value, noise=way.floor))
            return None
        own = min(error, self._strength(via, value)) if rivals else error
        return Way(value, own, way.floor, way.is_convention and is_convention, way.length + 1)

    def _was_undone_before(self, way: Way, via: Node, value: Observation) -> bool:
        """In this place of another layer, or in the forward pass of the unrecorded code that makes this gradient."""
        if value.phase != way.last.phase and type(via) is Unrecorded and value.scope is not None:
            return bool(self._undone) and not self._is_of_fed_weight(value)
        return place_of(value) in self._agreeing

    def _is_of_fed_weight(self, gradient: Observation) -> bool:
        """Whether it is the gradient of an agreeing weight whose layer takes the difference as its input.

        Two spellings of one function give a weight the same gradient. So this difference was only scaled down.
        """
        at = self._tracker.graph.at
        weight = at.get(gradient.subject) if gradient.of_weight and gradient.subject else None
        if weight is None or weight.is_suspect or weight.is_hidden:
            return False
        return any(at.get(leaf) in self._found.ways for leaf in gradient.call.tensors(*INPUTS))

    def _strength(self, source: Node, node: Node) -> float:
        """The error that the difference gives a node by way of one source, unless it is undone there."""
        way = self._found.ways[source]
        return way.error * (share_in(self._tracker.graph, way.last, source, node) if type(node) is Observation else 1.0)

    def _error_from(self, source: Node) -> float:
        """What a source that the difference has not reached gives a value."""
        error = self._tracker.echoes.get(source, 0.0)
        if isinstance(source, Observation) and source.role == "state" and self._question.value.role != "state":
            error = max(error, source.error)
        return max(_ECHO_GAIN * error, self._tracker.noise_after(source))

    def _noise_of(self, value: Observation) -> float:
        return max(self._tracker.noise_after(value), min(self._question.noise, self._question.value.error / 2))

    def _is_doubtful(self, way: Way, via: Node, value: Observation) -> bool:
        """Whether the value may well owe nothing to the difference.

        A mask in another form need change nothing. Unrecorded code need not use a value again once it has undone it.
        """
        undone = self._undone.get(place_of(way.last))
        is_unseen = undone is not None and (
            undone is not way.last or (type(via) is Unrecorded and value.role == "passed")
        )
        has_fallen = self._strength(via, value) > UNDONE * self._question.error_of(value)
        return way.is_convention or is_unseen or has_fallen or value.phase != way.last.phase

    def _is_likelier(self, rivals: list[Observation], value: Observation) -> bool:
        tracker = self._tracker
        return value in tracker.proven or any(
            not (rival in tracker.harmless or tracker.is_convention(rival)) for rival in rivals
        )

    def _end(self, way: Way, via: Node, value: Observation) -> None:
        """The value agrees. That is either proof that the difference was undone, or says nothing."""
        tracker, expected = self._tracker, self._strength(via, value)
        left = max(self._question.error_of(value), tracker.precision.roundoff)
        fall = expected / left
        has_faded = fall <= UNDONE or self._is_only_diluted(left)
        if has_faded and self._can_fade(way, via, expected) and place_of(value) not in self._agreeing:
            self._found.lasts = value in tracker.live and value.phase == self._question.value.phase
            return
        self._undone.setdefault(place_of(way.last), way.last)
        if fall > _PLAINLY_UNDONE:
            self._found.undone_in.append(value)
            is_used = type(via) is not Unrecorded or value.role == "output"
            if way.is_convention or (is_used and is_written_differently(tracker.graph, value)):
                self._agreeing.add(place_of(value))  # one mask, or one residual stream, goes through all layers

    def _is_only_diluted(self, left: float) -> bool:
        """No code is there to undo a kernel's own error, so a mild fall is an average, as attention takes of noise."""
        question = self._question
        if not question.is_kernels or self._found.meets_another:
            return False
        return question.error_of(question.value) <= _PLAINLY_UNDONE * left

    def _can_fade(self, way: Way, via: Node, expected: float) -> bool:
        last, least = way.last, self._question.fades_after
        if least is None or way.length < least:
            return False
        if last.target is None or last.golden is None:
            # A path that one run lacks counts however small it is, unless its gradient is itself only rounding, as that
            # of the maximum which a softmax subtracts.
            return type(via) is not Unrecorded and expected > UNDONE * roundoff(last.leaf.dtype)
        if way.is_convention and type(via) is Unrecorded:
            return False
        return last.leaf.is_float and not last.difference.relation


def _is_gradient(node: Node) -> bool:
    if isinstance(node, Unpaired):
        return node.gradient is not None
    return isinstance(node, Observation) and node.phase == "backward"


def _is_unchecked(result: Node) -> bool:
    """A result whose values a dump lacks may hold any difference that reaches it."""
    return isinstance(result, Observation) and result.difference.relation == "unknown" and result.leaf.size > 0
