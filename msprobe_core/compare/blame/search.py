"""Find the causes: the values beyond their bound that no earlier cause explains, and that nothing undoes."""

import math
from collections.abc import Container, Iterable
from typing import NamedTuple

from msprobe_core.compare.blame.conventions import is_same_kernel
from msprobe_core.compare.blame.dilution import may_be_cancellation
from msprobe_core.compare.blame.echoes import Echoes
from msprobe_core.compare.blame.folded_weights import may_be_folded
from msprobe_core.compare.blame.lone_gradients import lone_gradients
from msprobe_core.compare.blame.other_layers import OtherLayers
from msprobe_core.compare.blame.proof import Proof
from msprobe_core.compare.blame.repeated_code import made_by_same_code
from msprobe_core.compare.blame.trail import Question, Tracker, Trail
from msprobe_core.compare.graph.nodes import Graph, Node, Observation
from msprobe_core.compare.pair.run import INPUTS
from msprobe_core.compare.predict import constants as c
from msprobe_core.compare.predict.precision import Precision
from msprobe_core.compare.predict.rounding import result_bound
from msprobe_core.dump.records import Call
from msprobe_core.numerics.pairwise import AGREE

_MOST_FINDINGS = 1000  # in one step of one rank; more means unrelated weights, which a note says in one line
_UNRELATED = 0.45  # a weight that is farther off may be the same one in another form, such as 1 + w against w
_OWN_VALUES = 2  # a folded weight changes its layer's output, which the other run's further layers then correct


class Finding(NamedTuple):
    value: Observation
    certain: bool = False
    """Whether it rests on a setting or a weight, and so holds whatever went wrong before it."""
    objected: Call | None = None
    """The call whose setting proves it."""


class Search:
    def __init__(self, graph: Graph, precision: Precision, results: Container[Node], exact: bool) -> None:
        self._graph, self._precision, self._exact = graph, precision, exact
        self._tracker = Tracker(graph, precision, results, exact)
        self._other_layers = OtherLayers(self._tracker)
        self._echoes = Echoes()
        self._proofs: dict[Observation, Proof] = {}
        self._new_differences: dict[Observation, Question] = {}
        self._into_gradients = False

    def findings(self, proofs: Iterable[Proof]) -> list[Finding]:
        """In the order of the target run."""
        strongest_last = sorted(proofs, key=lambda proof: (not proof.may_be_undone, proof.is_plugins))
        self._proofs = {proof.value: proof for proof in strongest_last}
        self._tracker.proven = {value for value, proof in self._proofs.items() if not proof.may_be_undone}
        found = self._sweep()
        # Behind a forward fault all gradients are wrong. Without one, a forward value may matter to them alone.
        if self._tracker.harmless and all(finding.value.phase != "forward" for finding in found):
            self._into_gradients = True
            found = self._sweep()
        by_value = {finding.value: finding for finding in found}
        for value in made_by_same_code(self._graph, by_value):
            by_value.setdefault(value, Finding(value))
        return sorted(by_value.values(), key=lambda finding: self._tracker.places[finding.value])

    def magnifier(self) -> list[Finding]:
        """For results beyond their bound with no cause: the call that blew rounding up to that size, if one did.

        Or else the weights at which a wrong gradient arises all at once.
        """
        limit = result_bound(self._precision.roundoff)
        for value in self._graph.observations:
            is_magnified = max(value.tolerated, limit) < value.error <= value.allowed < math.inf
            is_forward = value.phase == "forward" and value.role == "output" and not value.is_tie
            if is_magnified and is_forward and self._follow(Question(value, limit)).lasts:
                return [Finding(value)]
        return [Finding(value) for value in lone_gradients(self._graph, self._precision, self._tracker.results)]

    def _sweep(self) -> list[Finding]:
        self._echoes = Echoes()
        self._tracker.echoes = self._echoes.errors
        found: dict[Node, Finding] = {}
        has_recomputed, is_isolated = False, self._graph.pairing.target.dump.header.isolated
        for node in self._graph.nodes:
            if isinstance(node, Observation):
                # The graph lacks the values that a recomputed call saves, so it cannot trace what they spoil.
                is_spoilt = has_recomputed and node.phase == "backward"
                if not is_spoilt and (finding := self._finding(node)):
                    found[node] = finding
                    has_recomputed |= node.role == "recomputed"
                if len(found) == _MOST_FINDINGS:
                    break
                if is_isolated and node not in found and self._is_replaced(node):
                    continue
            self._echoes.hand_on(node, is_cause=node in found)
        return list(found.values())

    def _is_replaced(self, value: Observation) -> bool:
        """In an isolated run, no earlier cause reaches past a golden value."""
        return value.role == "passed" and not value.is_hidden and value.error <= self._precision.rounding / 2

    def _finding(self, value: Observation) -> Finding | None:
        if (proof := self._proofs.get(value)) and self._holds(proof):
            return Finding(value, not proof.is_measured, proof.call)
        questions = self._questions(value)
        if not questions or not self._is_judged(value) or self._echoes.explain(value):
            return None
        if self._is_layout_behind_cause(value):
            return None
        if self._exact and value.role == "output" and not (value.inherited or value.difference.relation):
            return Finding(value)
        for trail in map(self._follow, questions):
            if not value.is_tie and (trail.lasts or self._is_unused_parameter(value, trail)):
                return Finding(value, value.role == "weight")
        return None

    def _is_layout_behind_cause(self, value: Observation) -> bool:
        """Layers of two classes may store a weight in two orders. Their outputs tell, unless the inputs are spoilt."""
        pairing, call = self._graph.pairing, value.call
        if value.role != "weight" or value.golden is None or not self._tracker.is_convention(value):
            return False
        given = (self._graph.at.get(leaf) for leaf in call.tensors(*INPUTS))
        is_spoilt = any(own in self._echoes.errors and own.error > AGREE for own in given if own is not None)
        return is_spoilt and pairing.target.op(call) != pairing.golden.op(value.golden.call)

    def _holds(self, proof: Proof) -> bool:
        value = proof.value
        if proof.is_measured and self._echoes.explain(value):
            return False
        if proof.is_plugins or (not proof.may_be_undone and value in self._tracker.live):
            return True
        noise = c.SIMPLE_GAIN * value.inherited + self._precision.rounding
        return value.error > noise and self._is_judged(value) and self._follow(Question(value, noise)).lasts

    def _is_judged(self, value: Observation) -> bool:
        """Inside an optimizer, the new weights are judged instead, if the dumps have them.

        If not, only an op with equal inputs is judged: Adam turns a gradient that is mere noise into a full step.
        """
        if value.call.region is None:
            return value.call not in self._graph.update_ops
        has_equal_inputs = value.role == "output" and not value.inherited
        return not self._graph.pairing.has_updates and (value.call.region != "optimizer" or has_equal_inputs)

    def _questions(self, value: Observation) -> list[Question]:
        """One for each way in which the value is suspect."""
        found = [self._new_differences[value]] if value in self._new_differences else []
        if value.is_beyond_bound or self._lacks_path(value) or (value.is_tie and self._tracker.is_convention(value)):
            is_kernels = value not in self._proofs and is_same_kernel(self._graph, value)
            found.append(Question(value, value.tolerated, fades_after=self._fades_after(value), is_kernels=is_kernels))
        if value.worst_row > value.row_allowed:
            found.append(Question(value, value.row_allowed, by_rows=True))
        return found

    def _lacks_path(self, gradient: Observation) -> bool:
        """Whether a value that both runs compute alike gets a gradient in one only. No bound excuses that."""
        if gradient.target is not None and gradient.golden is not None:
            return False
        forward = self._graph.at.get(gradient.subject) if gradient.subject else None
        return forward is not None and forward.error < AGREE and not forward.is_hidden

    def _fades_after(self, value: Observation) -> int | None:
        if value.role == "weight":
            return _OWN_VALUES if may_be_folded(self._graph.pairing, value.call) else 0
        is_innocent = value.role == "state" or may_be_cancellation(self._graph, value)
        return None if is_innocent else 0

    def _is_unused_parameter(self, value: Observation, trail: Trail) -> bool:
        """A parameter is wrong even if this batch does not feel it, unless something else differs that can undo it."""
        if value.role != "weight" or value.leaf.section == "buffers" or not value.leaf.is_float:
            return False
        is_in_other_form = value.error >= _UNRELATED or self._tracker.is_convention(value)
        meets_another = trail.meets_another and not self._precision.is_quantised  # there all values differ
        return not (is_in_other_form or meets_another or may_be_folded(self._graph.pairing, value.call))

    def _follow(self, question: Question) -> Trail:
        value = question.value
        agreeing = self._other_layers.where_undone(value)
        trail = self._tracker.follow(question._replace(into_gradients=self._into_gradients, agreeing=agreeing))
        self._new_differences.update({later.value: later for later in trail.new_differences})
        if not trail.lasts:
            self._tracker.harmless.update(trail.ways)
        return trail
