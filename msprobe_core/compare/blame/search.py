"""Find the causes: the values beyond their bound whose error no earlier cause explains, and nothing later undoes."""

import math
import sys
from collections.abc import Container, Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

from msprobe_core.compare.blame.proof import Proof
from msprobe_core.compare.graph.nodes import Graph, Node, Observation, Unpaired, Unrecorded
from msprobe_core.compare.measure.patterns import is_permutation
from msprobe_core.compare.pair.run import value_of
from msprobe_core.compare.predict import constants as c
from msprobe_core.compare.predict.operation import excess, rms
from msprobe_core.compare.predict.precision import Precision
from msprobe_core.compare.predict.rounding import result_bound
from msprobe_core.compare.predict.ties import is_tie
from msprobe_core.dump.records import Call
from msprobe_core.numerics.dtypes import is_float
from msprobe_core.ops.traits import Trait

_MOST_FINDINGS = 1000  # in one step of one rank; more means unrelated weights, which a note says in one line


class Finding(NamedTuple):
    value: Observation
    certain: bool = False
    """Whether it rests on a setting or a weight, and so holds whatever went wrong before it."""
    objected: Call | None = None
    """The call whose setting proves it."""


class Search:
    def __init__(self, graph: Graph, precision: Precision, results: Container[Node], exact: bool) -> None:
        self._graph, self._precision, self._results, self._exact = graph, precision, results, exact
        self._side = graph.pairing.target
        self._sees_every_op = self._side.sees_every_op and graph.pairing.golden.sees_every_op
        self._spread: dict[Node, float] = {}
        """The error that the causes so far bring to each value."""
        self._proven: set[Observation] = set()
        self._harmless: set[Node] = set()
        """The suspects that came to nothing, and the values that they spoilt."""

    def findings(self, proofs: Iterable[Proof]) -> list[Finding]:
        """In the order of the target run."""
        proven = {
            proof.value: proof
            for proof in sorted(proofs, key=lambda proof: (not proof.may_be_undone, proof.is_plugins))
        }
        self._proven = {value for value, proof in proven.items() if not proof.may_be_undone}
        found: list[Finding] = []
        spread, is_recomputed = self._spread, False
        for node in self._graph.nodes:
            brought = 0.0
            for up in node.upstream if spread else ():
                if up in spread and spread[up] > brought:
                    brought = spread[up]
            if isinstance(node, Observation) and len(found) < _MOST_FINDINGS:
                is_echo = is_recomputed and node.phase == "backward"  # the graph lacks the values that it saved
                finding = None if is_echo else self._finding(node, proven.get(node), brought)
                if finding is not None:
                    found.append(finding)
                    is_recomputed = is_recomputed or node.role == "recomputed"
                if not finding and self._is_replaced(node):
                    continue
                if finding or brought:
                    is_magnified = not finding and node.tolerated < node.error <= node.allowed
                    brought = max(c.FADING * brought, 0.0 if is_magnified else node.error, sys.float_info.min)
            if brought:
                spread[node] = brought
        return found

    def _is_replaced(self, value: Observation) -> bool:
        """In an isolated run, no earlier cause reaches past a golden value."""
        is_golden = value.role == "passed" and not value.is_hidden and value.error <= self._precision.rounding / 2
        return is_golden and bool(self._side.dump.header.isolated)

    def magnifier(self) -> list[Finding]:
        """For outputs beyond their bound with no cause: the call that blew rounding up to that size, if one did."""
        limit = result_bound(self._precision.roundoff)
        for value in self._graph.observations:
            is_magnified = max(value.tolerated, limit) < value.error <= value.allowed < math.inf
            is_forward = value.phase == "forward" and value.role == "output" and not value.is_tie
            if is_magnified and is_forward and self._reaches_result(value, limit):
                return [Finding(value)]
        return []

    def _finding(self, value: Observation, proof: Proof | None, brought: float) -> Finding | None:
        if proof is not None and (proof.is_plugins or (not proof.may_be_undone and value in self._live)):
            return Finding(value, True, proof.call)
        if (proof is None and not value.is_suspect) or not self._is_judged(value):
            return None
        directed = c.SIMPLE_GAIN * value.inherited + self._precision.rounding
        if proof is not None and value.error > directed and self._reaches_result(value, directed):
            return Finding(value, True, proof.call)
        if not value.is_suspect:
            return None
        conditioning = value.allowed / value.tolerated if 0 < value.tolerated < value.allowed < math.inf else 1.0
        if max(value.error, 0.0 if value.is_beyond_bound else value.worst_row) <= c.ECHO * brought * conditioning:
            return None
        # A parameter is a fault even where this batch does not feel it, unless it is stored in another way.
        is_parameter = value.role == "weight" and value.leaf.section != "buffers" and is_float(value.leaf.dtype)
        if is_parameter and value.error < c.UNSEEN_JUMPS and not self._is_convention(value):
            return Finding(value, True)
        if self._exact and value.role == "output" and not (value.inherited or value.difference.relation):
            return Finding(value)
        if value.is_beyond_bound and self._reaches_result(value, value.tolerated):
            return Finding(value, value.role == "weight")
        is_in_rows = value.worst_row > value.row_allowed and self._reaches_result(value, value.row_allowed, True)
        return Finding(value) if is_in_rows else None

    def _is_judged(self, value: Observation) -> bool:
        """Updates are judged by the weights. Adam makes a full step of noise, so only equal inputs prove anything."""
        is_plain_op = value.role == "output" and not value.inherited
        if value.call.region is None:
            return value.call not in self._graph.update_ops
        return not self._graph.pairing.has_updates and (value.call.region != "optimizer" or is_plain_op)

    def _reaches_result(self, suspect: Observation, noise: float, by_rows: bool = False) -> bool:
        """Follow its error through the values that show it, to a result or until it is too diluted to be seen."""
        may_fade, conventions = self._may_fade(suspect), {suspect} if self._is_convention(suspect) else set()
        noise = min(noise, (suspect.worst_row if by_rows else suspect.error) / 2)
        followed: set[Node] = {suspect}
        has_rival = bool(conventions or self._proven) or any(
            other is not suspect and other not in self._harmless for other in self._suspects
        )
        pending: list[tuple[Node, Observation]] = [(suspect, suspect)]
        while pending:
            node, last = pending.pop()  # `last` is the latest value on this way that showed the error
            if node in self._results and (node is last or self._is_unchecked(node)):
                return True
            is_convention = last in conventions
            for later in self._users(node):
                if later in followed or (type(later) is Unpaired and later.gradient and last.phase == "forward"):
                    continue
                crosses = isinstance(later, Observation) and later.phase != last.phase
                is_weak = is_convention or crosses or type(later) is Unrecorded
                is_contested = has_rival or (crosses and self._forward_is_wrong)
                if is_weak and is_contested and self._has_other_source(later, followed, noise):
                    continue
                if (
                    not isinstance(later, Observation)
                    or later.is_hidden
                    or (by_rows and not later.worst_row and later.error)
                ):
                    pending.append((later, last))
                elif is_convention and later.is_tie and is_tie(self._graph, later, later.drift):
                    continue  # the same values in another order break a true tie the other way
                elif self._shows(later, max(noise, self._usual(suspect), _trained(later, suspect)), by_rows, followed):
                    pending.append((later, later))
                    if is_convention and self._is_convention(later):
                        conventions.add(later)
                elif may_fade and later.phase == suspect.phase and self._fades(last, node, later, by_rows):
                    return True
                else:
                    continue
                followed.add(later)
        self._harmless |= followed
        return False

    def _users(self, node: Node) -> Sequence[Node]:
        """Where the ops that use a value are known, it goes to them and not to all the later code."""
        is_traced = self._sees_every_op and isinstance(node, Observation) and node.phase == "forward"
        if is_traced and isinstance(node, Observation) and value_of(node.leaf) in self._side.first_use:
            return [later for later in node.downstream if type(later) is not Unrecorded]
        return node.downstream

    def _is_unchecked(self, result: Node) -> bool:
        """A result in another layout has the same statistics whatever order its elements are in."""
        return isinstance(result, Observation) and result.difference.relation == "unknown" and result.leaf.size > 0

    def _shows(self, value: Observation, noise: float, by_rows: bool, followed: set[Node]) -> bool:
        """Whether a value has more error than it would have without the suspect."""
        error = value.worst_row if by_rows else value.error
        others = [up for up in value.upstream if up not in followed]
        earlier = (2 * up.carried for up in others if up in self._spread)
        return error > max([noise, *earlier, *map(self._usual, others)])

    def _usual(self, node: Node) -> float:
        """The error that rounding gives the values after a node."""
        return 0.0 if self._exact else c.GAIN * c.DRIFT_SHARE * node.drift + self._precision.rounding / 2

    def _has_other_source(self, node: Node, followed: set[Node], noise: float) -> bool:
        """Whether another wrong value arrives here too, and so is the likelier source of what comes out."""
        others = [up for up in node.upstream if up not in followed and up not in self._harmless]
        return node in self._proven or any(
            (up.is_suspect or up.inherited > noise)
            and up.error > max(noise, self._usual(up))
            and not self._is_convention(up)
            if isinstance(up, Observation)
            else isinstance(node, Observation)
            and node.phase == "backward"
            and up.inherited > max(noise, self._usual(up))
            for up in others
        )

    def _fades(self, last: Observation, via: Node, value: Observation, by_rows: bool) -> bool:
        """Whether `value` may still hold the error of `last`, below its noise. If not, the error was undone."""
        if value not in self._live or last.difference.relation or not is_float(last.leaf.dtype):
            return False
        traits = self._side.traits(value.call) if value.role == "output" else Trait.NONE
        if isinstance(via, Unpaired) and via.call.kind == "api":
            traits |= (self._side if via.in_target else self._graph.pairing.golden).traits(via.call)
        is_unseen = type(via) is Unrecorded and not self._sees_every_op and not self._is_convention(last)
        # Gradients are summed wherever a value has several users.
        is_sum = traits & Trait.ADDITIVE or is_unseen or (value.phase == "backward" and value.role != "output")
        share = min(1.0, rms(last.leaf) / (rms(value.leaf) or 1.0)) if is_sum else 1.0
        before, after = (one.worst_row if by_rows else one.error for one in (last, value))
        return before * share <= c.UNDONE * max(after, self._precision.roundoff)

    def _may_fade(self, suspect: Observation) -> bool:
        """False where its error may be innocent, so that only a result that shows it counts against it."""
        is_known = suspect.role == "output" and bool(self._side.traits(suspect.call))
        if suspect.role == "state" or is_known or suspect.target is None or suspect.golden is None:
            return suspect.role != "state"
        # Code of which nothing is known may have subtracted large values from one another.
        nodes = [*suspect.upstream, *suspect.gap()]
        given = (up for node in nodes for up in (node.upstream if type(node) is Unrecorded else [node]))
        largest = max(
            (rms(up.leaf) for up in given if isinstance(up, Observation) and up.phase == suspect.phase), default=0.0
        )
        return (
            suspect.error > suspect.allowed * excess(largest, max(rms(suspect.target), rms(suspect.golden)))
            or suspect.error <= suspect.allowed
        )

    def _is_convention(self, value: Observation) -> bool:
        """Whether it differs as two spellings do: in shape, in order, or in how a mask is written."""
        if value.target is None or value.golden is None:
            return False
        if value.difference.relation in ("shape", "layout", "mask") or value.leaf.dtype == "bool":
            return True
        noise = self._precision.rounding / 2 + value.drift
        return is_permutation(value.target, value.golden, value.error, noise)

    @cached_property
    def _suspects(self) -> list[Observation]:
        return [value for value in self._graph.observations if value.is_suspect and not self._is_convention(value)]

    @cached_property
    def _forward_is_wrong(self) -> bool:
        """Then every gradient is wrong too, which proves nothing against a value that was undone going forward."""
        limit = result_bound(self._precision.roundoff)
        values = self._graph.observations
        return any(value.error > limit and value.phase == "forward" and value in self._results for value in values)

    @cached_property
    def _live(self) -> set[Node]:
        """The values from which some difference, however small, leads to a result."""
        live: set[Node] = set()
        for node in reversed(self._graph.nodes):
            differs = not isinstance(node, Observation) or node.error or node.is_hidden
            is_seen = self._sees_every_op and type(node) is Unrecorded
            if differs and not is_seen and (node in self._results or not live.isdisjoint(node.downstream)):
                live.add(node)
        return live


def _trained(value: Observation, suspect: Observation) -> float:
    """The error that a value may have from weights that earlier updates have moved apart, unless those are in doubt."""
    operands = () if suspect.role == "state" else value.operands(value.gap())
    return max((2 * up.error for up in operands if up.role == "state"), default=0.0)
