"""Give each value of the graph its bound, from what made it and the errors of what it was made from."""

import math
from collections.abc import Callable, Hashable, Iterable
from functools import cache

from msprobe_core.compare.blame import constants as c
from msprobe_core.compare.blame.bound import Computation, bound, jump_bound, result_bound, rounding
from msprobe_core.compare.blame.conditioning import (
    backward_magnification,
    forward_magnification,
    incoming_norm,
    magnification,
    rms,
)
from msprobe_core.compare.blame.precision import Precision, angle_tables
from msprobe_core.compare.blame.ties import is_tie
from msprobe_core.compare.graph.code import Code, code_of
from msprobe_core.compare.graph.nodes import Graph, Node, Observation, Unpaired, Unrecorded
from msprobe_core.compare.measure.patterns import constant_factor, in_proportion
from msprobe_core.compare.pair.estimate import unmasked_norm
from msprobe_core.compare.pair.run import INPUTS, content_of
from msprobe_core.dump.records import Call
from msprobe_core.numerics.dtypes import roundoff
from msprobe_core.ops.traits import Trait

Floor = Callable[[Observation], None]
"""Puts a measured bound in place of an observation's estimated one."""

_JUMPS = Trait.KINKED | Trait.STEPPED
_MEASURED = frozenset([Observation])


class Tolerances:
    def __init__(self, graph: Graph, precision: Precision, exact: bool, floors: Iterable[Floor] = ()) -> None:
        self._graph, self._precision, self._exact, self._floors = graph, precision, exact, list(floors)
        self._target = graph.pairing.target
        self._tables = angle_tables(graph)
        self._worst_rows: dict[Node, float] = {}
        self._handed_on: dict[Call, set[Hashable]] = {}
        self._padded: set[Node] = set()
        """The values whose padded positions differ."""
        self.doubts: list[Observation] = []
        """The gradients that only a kink would explain, in unrecorded code that shows no sign of having one."""

    def apply(self) -> None:
        for node in self._graph.nodes:
            for up in node.upstream:
                if up.carried > node.inherited:
                    node.inherited = up.carried
                if up.drift > node.drift:
                    node.drift = up.drift
                if up.magnified > node.magnified:
                    node.magnified = up.magnified
            node.carried = node.inherited
            if isinstance(node, Observation):
                if node.inherited > c.LARGEST_STRETCH:
                    self._weigh_unpaired(node)
                self._judge(node)
            elif isinstance(node, Unpaired):
                self._pass_on(node)
            elif isinstance(node, Unrecorded) and node.rerouted:
                could_tie = math.sqrt(node.rerouted) <= jump_bound(max(node.inherited, node.drift), 0, 0.0)
                node.carried = 1.0 if could_tie else node.carried
            self._follow_rows(node)

    def _weigh_unpaired(self, value: Observation) -> None:
        """An unpaired call's error is relative to its own run's value. A small one excuses no large one."""
        if any(type(up) is Unpaired for up in value.upstream):
            shares = self._norm_shares(value)
            value.inherited = max(
                up.carried * (shares[not up.in_target] if isinstance(up, Unpaired) and up.carried != 1 else 1.0)
                for up in value.upstream
            )

    def _pass_on(self, node: Unpaired) -> None:
        side = self._graph.pairing.sides[not node.in_target]
        if side.traits(node.call) & Trait.UNINITIALISED:
            node.carried = 1.0
        elif not (node.gradient or node.leaf).norm:  # what a cancellation leaves is noise, and not zeros
            return
        elif node.gradient is not None:
            self._magnify(node, backward_magnification(side, node.call, node.leaf, node.gradient.norm))
        elif node.leaf.section == "output":
            self._magnify(node, forward_magnification(side, node.call, node.leaf, rms(node.leaf)))

    def _magnify(self, node: Node, magnification: float) -> None:
        """For a value that was not measured: it may have the error that its call can give it."""
        if magnification > 1:
            node.carried = min(2.0, (node.inherited + self._precision.roundoff) * magnification)

    def _follow_rows(self, node: Node) -> None:
        """A value without a sketch hands on what is known of the rows before it."""
        rows = node.difference.rows if isinstance(node, Observation) else None
        if rows.padding_differs if rows else self._padded and self._follows_padding(node):
            self._padded.add(node)
        if not isinstance(node, Observation) or (node.phase == "forward" and node.error):
            inherited = max(map(self._worst_rows.get, node.upstream, [0.0] * len(node.upstream)), default=0.0)
            self._worst_rows[node] = rows.worst if rows and rows.worst else max(inherited, node.carried)
            if isinstance(node, Observation) and rows and node.role in ("output", "passed"):
                noise = max(inherited, rows.typical, node.drift, self._precision.rounding / 2, c.RESOLUTION)
                node.row_allowed = max(c.ROW_GAIN * noise, node.allowed)
                if node.worst_row > node.row_allowed:
                    node.row_allowed *= magnification(self._graph, node)

    def _follows_padding(self, node: Node) -> bool:
        is_small = isinstance(node, Observation) and node.error <= self._precision.rounding
        return not is_small and not self._padded.isdisjoint(node.upstream)

    def _judge(self, value: Observation) -> None:
        difference, is_discrete = value.difference, not value.leaf.is_float
        is_padded = bool(self._padded) and not difference.rows and self._follows_padding(value)
        value.is_hidden = difference.relation in ("layout", "unknown") or is_padded
        value.allowed = value.tolerated = self._fixed_bound(value)
        if value.allowed < 0:
            self._bound_computed(value)
        elif is_discrete and value.error and value.role in ("output", "passed"):
            value.is_tie = is_tie(self._graph, value, value.inherited)
            value.allowed = max(value.allowed, value.error * value.is_tie)
        value.magnified = min(value.magnified, value.error) if not value.is_hidden else value.magnified
        for floor in self._floors:
            floor(value)
        if is_padded or (
            value.error and value.role == "output" and self._target.traits(value.call) & Trait.UNINITIALISED
        ):
            value.allowed = math.inf
        elif self._exact and not (value.inherited or value.drift):
            value.allowed, value.is_tie = 0.0, False
        if is_padded:
            self._magnify(value, magnification(self._graph, value))
        elif value.error and is_discrete:
            value.carried = 1.0  # one changed index selects a wholly different value
        else:
            value.carried = max(value.error, value.inherited * value.is_hidden)
            noise = max(value.error, difference.rows.typical if difference.rows else 0.0)
            if value.drift < noise <= self._precision.drift_ceiling and value.role != "state" and not value.is_suspect:
                value.drift = noise

    def _fixed_bound(self, value: Observation) -> float:
        """For values that inherit no error by arithmetic; -1 for the others."""
        if value.role == "weight":
            return self._precision.storage(value)
        if value.role == "state":  # earlier updates, each as far off as jumps make it
            return jump_bound(self._precision.rounding, 0, 0.0) * value.leaf.is_float
        if not value.leaf.is_float and not isinstance(value.leaf.value, float):
            return math.inf if value.inherited >= 1 and value.leaf.is_tensor else 0.0
        if value in self._tables:  # its angles are known exactly, so it has no excuse but its own dtype
            return max(
                c.GAIN * c.LIBRARY, roundoff(value.leaf.dtype), roundoff(value.golden.dtype if value.golden else "")
            )
        return -1.0

    def _bound_computed(self, value: Observation) -> None:
        method, inherited, drift = value.difference.method, value.inherited, value.drift
        is_direct = value.error <= 2 * drift or _MEASURED.issuperset(map(type, value.upstream))
        if (is_direct and value.error <= min(2 * inherited, c.LARGEST_STRETCH)) or not (
            value.target and value.golden and value.leaf.is_tensor
        ):
            # No bound is lower than this one, so the code and the sizes need no look.
            least = _least(self._precision.roundoff, method, value.role != "output")
            value.allowed = value.tolerated = bound(least, inherited, drift)
            return
        code = code_of(self._graph, value)
        how = Computation(
            roundoff=max(self._precision.of(value), self._precision.of_products(code.traits, code.is_unseen)),
            method=method,
            is_region=value.role != "output" or value.call.kind != "api",
            steps=max(len(value.upstream) * (value.role != "output"), len(code.calls)),
            is_simple=code.is_simple,
            sums=bool(inherited or drift) or not code.is_simple,
            is_approximated=code.is_approximated or (code.is_unseen and not self._precision.same_platform),
            scatters=code.is_gathered or value.leaf.size < c.FEW_ELEMENTS,
            lost=self._precision.underflow(value) + self._precision.swamping(value, code.traits),
        )
        magnified = magnification(self._graph, value)
        if magnified == 1 and not how.scatters:
            how = how._replace(is_directed=constant_factor(value.target, value.golden, value.error) is not None)
        value.tolerated = bound(how, inherited, drift)
        jumps = 0.0 if how.is_directed else self._jumps(value, code)
        smooth = bound(how._replace(magnification=magnified), inherited, drift)
        value.allowed = max(smooth, jumps)
        is_doubtful = smooth < value.error <= jumps and not code.traits & _JUMPS
        if is_doubtful and not (self._shows_relu(value) or self._shows_cancellation(value)):
            self.doubts.append(value)
        is_conditioned = magnified > 1 or any(node.carried > node.inherited for node in code.gap)
        is_selected = any(up.carried == 1 for up in value.upstream)  # by another index, so it may have any size
        if not (is_conditioned or how.scatters or is_selected) and self._is_stretched(value, code):
            value.allowed = min(value.allowed, c.LARGEST_STRETCH)
        if value.error <= value.allowed and (is_conditioned or jumps or how.lost > rounding(how)):
            # Only rounding may widen the results' bound: a fault would excuse itself.
            limit = result_bound(self._precision.roundoff, value.magnified, value.phase == "backward")
            if all(up.error <= limit or up.is_hidden for up in value.operands(code.gap)):
                value.magnified = max(value.magnified, value.error)

    def _jumps(self, value: Observation, code: Code) -> float:
        perturbation, size = max(value.inherited, value.drift), value.leaf.size or 1
        if value.phase != "backward":
            return jump_bound(perturbation, size, 2 / math.sqrt(size)) if code.traits & Trait.STEPPED else 0.0
        if (
            not (code.traits & Trait.KINKED or (code.is_unseen and not self._is_handed_on(value)))
            or value.target is None
            or value.golden is None
        ):
            return 0.0
        # The elements at a kink carry the incoming gradient, which may be larger than what is sent back.
        scaled = (value.target, 1.0), (value.golden, self._graph.loss_scale)
        norm = max(leaf.norm * scale for leaf, scale in scaled) or 1.0
        largest = max(abs(extreme or 0.0) * scale for leaf, scale in scaled for extreme in leaf.statistics[:2])
        share = (
            max(1.0, incoming_norm(value.call) / norm) if value.role == "output" and value.call.kind == "api" else 1.0
        )
        perturbation *= share**2
        rows = value.difference.rows
        if rows and rows.typical > jump_bound(perturbation, size, 0.0):  # one element cannot spoil most rows
            largest = 0.0
        jumps = jump_bound(perturbation, size, 2 * largest / norm)
        return jumps if code.traits & Trait.KINKED else min(jumps, c.UNSEEN_JUMPS)

    def _shows_relu(self, gradient: Observation) -> bool:
        """Whether the code around it hands on a tensor with no negative element."""
        module = gradient.call if gradient.role == "output" and gradient.call.kind == "module" else gradient.scope
        made = [leaf for call in self._target.children.get(module, ()) for leaf in call.tensors(*INPUTS)]
        made += module.tensors("output") if module else ()
        return any(leaf.is_float and leaf.size > 1 and (leaf.statistics[1] or 0.0) >= 0 for leaf in made)

    def _shows_cancellation(self, gradient: Observation) -> bool:
        """Whether its error is its forward value's, blown up, as where a loss subtracts nearly equal values."""
        value = self._graph.at.get(gradient.subject) if gradient.subject else None
        if not (value and value.target and value.golden and gradient.target and gradient.golden):
            return False
        return in_proportion((gradient.target, gradient.golden), (value.target, value.golden), self._graph.loss_scale)

    def _is_handed_on(self, gradient: Observation) -> bool:
        """Whether its forward value goes on as it is, into a layer or out of its module, and so meets no kink."""
        subject = gradient.subject
        if subject is None or gradient.role != "passed" or gradient.scope is None:
            return False
        inside = self._target.children.get(gradient.scope, ())
        if gradient.scope not in self._handed_on:
            taken = (leaf for call in inside for leaf in call.tensors(*INPUTS))
            self._handed_on[gradient.scope] = set(map(content_of, (*taken, *gradient.scope.tensors("output"))))
        return content_of(subject) in self._handed_on[gradient.scope]

    def _is_stretched(self, value: Observation, code: Code) -> bool:
        """Whether its norm is farther off than noise, or the norms that it is made from, explain."""
        if value.difference.relation or (own := self._stretch(value)) <= c.LARGEST_STRETCH:
            return False
        return own > c.LARGEST_STRETCH + c.SIMPLE_GAIN * max(map(self._stretch, value.operands(code.gap)), default=0.0)

    def _stretch(self, value: Observation) -> float:
        return 1.0 - min(self._norm_shares(value))

    def _norm_shares(self, value: Observation) -> tuple[float, float]:
        """The norms of the target's value and of the golden one, each over the larger."""
        ours, theirs = (unmasked_norm(leaf) if leaf else 0.0 for leaf in (value.target, value.golden))
        theirs *= self._graph.loss_scale if value.phase == "backward" else 1.0
        return (ours / max(ours, theirs), theirs / max(ours, theirs)) if ours or theirs else (1.0, 1.0)


@cache
def _least(unit_roundoff: float, method: str, is_region: bool) -> Computation:
    return Computation(unit_roundoff, method, is_region, is_directed=True)
