"""Sort the suspect observations into causes, echoes of earlier causes, and differences that come to nothing."""

import sys
from collections.abc import Mapping
from typing import NamedTuple

from msprobe_core.compare.comparators import Objection
from msprobe_core.compare.graph.forward import ForwardTrace
from msprobe_core.compare.graph.nodes import Node, Observation
from msprobe_core.compare.measure.patterns import constant_factor, is_permutation
from msprobe_core.compare.pair.run import INPUTS, value_of
from msprobe_core.dump.records import Call
from msprobe_core.numerics.dtypes import is_float, roundoff
from msprobe_core.ops.traits import Trait, traits_of

_ECHO = 6.0  # after a fault, errors are far beyond rounding and grow unevenly: a second fault must stand out this far
_FADING = 0.8  # of an earlier error, for each call since: a large value hides one for a few calls, not for a layer
_CONVENTION = 0.3  # a difference of convention is gross; a small one is never just another spelling
_FARTHEST = 3000  # nodes followed from one suspect, which keeps the search linear
_ANGLE_ERROR = 1e-4  # far above float32's rounding, below that of any half-precision angle


class Finding(NamedTuple):
    seen: Observation
    certain: bool = False
    """Whether it rests on a setting or a weight, and so holds whatever went wrong before it."""
    reason: str = ""
    """Set where the rule that found it knows more than the numbers show."""
    holder: Call | None = None
    """The module whose setting differs, where its result is made by a module inside it."""


class Blame:
    def __init__(self, trace: ForwardTrace, objections: Mapping[Call, list[Objection]]) -> None:
        self._trace = trace
        self._tolerance = trace.tolerance
        self._side = trace.pairing.target
        self._objections = objections
        self._taint: dict[Node, float] = {}
        self._outputs: dict[Observation, list[Call]] = {}
        for leaf, seen in trace.at.items():
            if leaf.section == "output" and seen.error:
                self._outputs.setdefault(seen, []).append(leaf.call.forward or leaf.call)

    def findings(self) -> list[Finding]:
        """In the order of the target run."""
        special = {finding.seen: finding for finding in self._by_special_rules()}
        found = []
        for seen in self._trace.observations:
            taint = self._taint_of(seen)
            finding = special.get(seen) or (self._by_numbers(seen, taint) if seen.is_suspect else None)
            if finding is None and not taint and self._tolerance.is_coarse:
                finding = self._small_factor(seen)
            if finding is None and taint and seen.error > 2 * seen.inherited:
                finding = self._by_structure(seen)
            if finding is not None:
                found.append(finding)
            if finding is not None or taint or (seen.excused and seen.error):
                magnified = finding is None and seen.rounding < seen.error <= seen.allowed
                self._taint[seen] = max(_FADING * taint, 0.0 if magnified else seen.error, sys.float_info.min)
        return found

    def _taint_of(self, seen: Observation) -> float:
        """The largest recent error on the way from an earlier cause to an observation; 0 if there is no such way."""
        taint = self._taint
        if not taint:
            return 0.0
        pending: list[Node] = [node for node in seen.upstream if type(node) is Node]
        while pending:  # bare nodes have no place among the observations, so they are filled in on demand
            node = pending[-1]
            unknown = [up for up in node.upstream if type(up) is Node and up not in taint]
            if unknown:
                pending += unknown
            elif pending.pop() not in taint:
                taint[node] = max((taint.get(up, 0.0) for up in node.upstream), default=0.0)
        return max((taint.get(node, 0.0) for node in seen.upstream), default=0.0)

    def _by_numbers(self, seen: Observation, taint: float) -> Finding | None:
        if seen.error <= _ECHO * taint * seen.allowed / (seen.rounding or 1.0) or self._is_optimizer_noise(seen):
            return None
        if seen.role == "weight":
            small = seen.leaf.section != "buffers" and seen.error < _CONVENTION and not self._is_permuted(seen)
            return Finding(seen, certain=True) if small or self._escapes(seen) else None
        return Finding(seen) if self._speaks_for_itself(seen) or self._escapes(seen) else None

    def _by_structure(self, seen: Observation) -> Finding | None:
        """Behind a large fault no jump can stand out far, so a modest one counts where the code differs too."""
        if seen.phase != "forward" or seen.excused or seen.error <= self._tolerance.base or self._is_permuted(seen):
            return None
        pairing = self._trace.pairing
        lone = {node.lone for node in seen.bridge() if node.lone and Trait.REARRANGING not in traits_of(node.op)}
        lone = {call for call in lone if call not in pairing.partner and call not in pairing.reverse}
        objected = seen.role == "result" and seen.call in self._objections and self._same_operands(seen.call)
        differs = len(lone) == 1 or objected
        return Finding(seen) if differs and self._escapes(seen, 1.5 * seen.inherited + self._tolerance.base) else None

    def _is_optimizer_noise(self, seen: Observation) -> bool:
        """Adam turns the noise of a zero gradient into a full step, so only equal inputs prove anything here."""
        in_step = seen.call.region == "optimizer"
        return in_step and (seen.role != "result" or seen.inherited > 0 or not self._same_ops(seen.call))

    def _speaks_for_itself(self, seen: Observation) -> bool:
        """In low precision a wrong result can drown in the noise before it leaves its module."""
        if not self._tolerance.is_coarse or seen.target is None or seen.golden is None:
            return False
        if seen.role != "result":
            return self._is_stray_weight(seen) and seen.error >= _CONVENTION and not self._is_permuted(seen)
        computes = Trait.REARRANGING not in traits_of(self._side.op(seen.call)) and seen.difference.relation in (
            "",
            "nonfinite",
        )
        return computes and self._same_ops(seen.call) and not self._is_permuted(seen)

    def _is_stray_weight(self, seen: Observation) -> bool:
        """Whether it is a trained tensor that no call has made, such as a weight of a layer that is never called."""
        if seen.phase != "forward" or seen.difference.relation or not self._side.sees_every_op:
            return False
        leaves = [leaf for leaf in (seen.target, seen.golden) if leaf and leaf.origin == leaf.row]
        return len(leaves) == 2 and seen.role == "passed" and all(leaf.requires_grad for leaf in leaves)

    def _same_ops(self, call: Call) -> bool:
        """Whether both runs spell the code around an API call alike."""
        pairing = self._trace.pairing
        other = pairing.partner[call]
        if call.kind != "api":
            return False
        return all(
            sibling in paired or Trait.REARRANGING in traits_of(side.op(sibling))
            for side, one, paired in ((pairing.target, call, pairing.partner), (pairing.golden, other, pairing.reverse))
            for sibling in side.children[one.parent if one.parent in side.children else None][:_FARTHEST]
        )

    def _same_operands(self, call: Call) -> bool:
        """False where one run adds the bias in the same call, say, and the other in the next."""
        return len(call.tensors(*INPUTS)) == len(self._trace.pairing.partner[call].tensors(*INPUTS))

    def _is_permuted(self, seen: Observation) -> bool:
        if seen.target is None or seen.golden is None:
            return False
        noise = self._tolerance.base / 2 + seen.background
        return is_permutation(seen.target, seen.golden, seen.error, noise)

    def _escapes(self, suspect: Observation, noise: float | None = None) -> bool:
        """Whether an error above `noise` reaches a place where two spellings of one model would have to agree."""
        noise = self._noise_around(suspect) if noise is None else noise
        around = {suspect.call, *suspect.call.ancestors()} if suspect.role == "result" else set()
        around |= {suspect.scope, *suspect.scope.ancestors()} if suspect.scope else set()
        if suspect.target is None or suspect.golden is None or suspect.difference.relation == "shape":
            around = set()
        elif suspect.error >= _CONVENTION and not self._tolerance.is_coarse:
            around = set()  # nothing drowns in float32, so a real fault is still to be seen at the next weights
        traced = suspect.phase == "forward" and self._side.sees_every_op and self._trace.pairing.golden.sees_every_op
        pending: list[Node] = [suspect]
        visited = set(pending)
        for node in pending:
            if isinstance(node, Observation):
                hidden = node.difference.relation in ("mask", "unknown", "layout")
                # Each order of the same values gives another estimate of their error, and one may be low by chance.
                hidden = hidden or (2 * node.error > noise and Trait.REARRANGING in traits_of(self._side.op(node.call)))
                if node.phase != suspect.phase or (node.error <= noise and not hidden):
                    continue
                if suspect.role != "weight" and node is not suspect and self._is_explained_by_earlier(node, visited):
                    continue
                if node.excused and self._is_permuted(suspect):
                    continue  # the same values in another order may break a tie the other way
                if node.error > noise and self._is_checkpoint(node, around, suspect):
                    return True
            # Where the ops that use a value are known, it goes to them and not to all the later code.
            used = traced and isinstance(node, Observation) and value_of(node.leaf) in self._side.first_use
            fresh = [later for later in node.downstream if later not in visited and not (used and later.opaque)]
            visited.update(fresh)
            pending += fresh if len(pending) < _FARTHEST else []
        return False

    def _is_explained_by_earlier(self, seen: Observation, followed: set[Node]) -> bool:
        """Whether an earlier cause arrives here by another way, with error enough of its own."""
        others = (up for up in seen.upstream if up not in followed and 2 * up.level > seen.error)
        return any(self._taint.get(up) or (self._taint and up.lone is not None) for up in others)

    def _noise_around(self, suspect: Observation) -> float:
        """The error that the places after a suspect would show without it."""
        if suspect.role == "state":
            return suspect.rounding
        if suspect.role != "weight":
            return min(suspect.rounding, suspect.error / 2)
        inputs = [self._trace.at.get(leaf) for leaf in suspect.call.tensors(*INPUTS)]
        others = [max(seen.level, seen.background) for seen in inputs if seen and seen.role not in ("weight", "state")]
        noise = 0.0 if self._tolerance.exact else 3 * max(others, default=0.0) + self._tolerance.base
        # Behind a large fault nothing can be proven. A gross difference then counts, unless it may be a layout.
        shape = suspect.leaf.shape
        may_be_layout = len(shape) == 2 and shape[0] == shape[1] and self._is_permuted(suspect)
        return noise if may_be_layout else min(noise, _CONVENTION)

    def _is_checkpoint(self, seen: Observation, around: set[Call], suspect: Observation) -> bool:
        if seen.phase == "backward":
            if seen.of_weight:  # one that is mostly cancellation differs in any two runs
                if seen.target is None or seen.golden is None:  # one call's share may merely be unrecorded
                    return seen.role == "weight gradient" or self._side.dump.level == "L1"
                return seen.allowed < 10 * seen.rounding or seen.error > seen.allowed
            return any(call in around for call in self._outputs.get(seen, ())) and not self._is_permuted(seen)
        if seen.leaf.section == "buffers_after" or seen.call.kind == "debug":
            return True
        for call in self._outputs.get(seen, ()):
            if call.parent is None and (call.kind != "api" or value_of(seen.leaf) not in self._side.first_use):
                return True
            if call in self._side.last_calls and call.parent is not None and not self._is_permuted(seen):
                return True
            has_weights = bool(call.record.parameters) or self._uses_weights(call)
            if (has_weights or (call in around and call.kind != "api")) and not self._is_permuted(seen):
                return True
        return False

    def _uses_weights(self, call: Call) -> bool:
        if call.kind != "api" or self._side.dump.level != "L1":
            return False
        given = [self._trace.at.get(leaf) for leaf in call.tensors(*INPUTS)]
        if None in given or not self._same_operands(call):
            return False
        op = self._side.op(call)
        named = bool(traits_of(op) & (Trait.NORMALISING | Trait.PRODUCTS)) and op not in ("matmul", "einsum")
        return named or any(seen and seen.role in ("weight", "state") for seen in given)

    def _by_special_rules(self) -> list[Finding]:
        """Faults whose error can be smaller than rounding in low precision."""
        found = [finding for call in self._objections if (finding := self._by_objection(call))]
        if self._tolerance.is_coarse and not self._tolerance.exact:
            for seen in self._trace.observations:
                if seen.error and (finding := self._rounded_angles(seen)):
                    found.append(finding)
        return found

    def _by_objection(self, call: Call) -> Finding | None:
        chooses = Trait.CHOOSING in traits_of(self._side.op(call))  # its indices are never blamed on their own
        if not chooses and not any(objection.decisive for objection in self._objections[call]):
            return None
        at = self._trace.at
        results = [at[leaf] for leaf in call.tensors("output", "buffers_after") if leaf in at]
        seen = max(results, key=lambda seen: seen.error, default=None)
        if seen is None or (chooses and not (seen.excused and self._same_ops(call) and self._escapes(seen))):
            return None
        op = self._side.op(call)
        if call.kind == "api" and (Trait.COMMUTATIVE in traits_of(op) or op in ("div", "sub")):
            # The same constant can be applied in another place, or in other steps.
            moved = seen.error >= _CONVENTION / 3 and not self._escapes(
                seen, 1.5 * seen.inherited + self._tolerance.base
            )
            if moved or not self._same_ops(call):
                return None
        holder = call if call.module != seen.call.module else None
        return Finding(seen, certain=True, holder=holder) if seen.error or self._tolerance.is_coarse else None

    def _rounded_angles(self, seen: Observation) -> Finding | None:
        """Sine and cosine turn an angle's relative error into an absolute one, which grows with the position."""
        if seen.role != "result" or seen.phase != "forward":
            return None
        reason = "angles are rounded to low precision before their sine and cosine are taken"
        if Trait.PERIODIC not in traits_of(self._side.op(seen.call)):
            rough = self._rough_table(seen)
            return None if rough is None else Finding(rough, reason=reason)
        angles = [node for node in seen.upstream if isinstance(node, Observation) and node.error > _ANGLE_ERROR]
        if not angles or (angles[0].leaf.statistics[0] or 0.0) < 2 * 3.1416:
            return None
        chain: list[Node] = [angles[0]]
        for node in chain:
            chain += [up for up in node.upstream if up.level > _ANGLE_ERROR and not up.opaque and up not in chain]
            if len(chain) > 40 or (isinstance(node, Observation) and self._is_learned(node)):
                return None  # angles that depend on weights or data carry the run's ordinary noise
        first = next(node for node in reversed(chain) if isinstance(node, Observation))
        return Finding(first, reason=reason)

    @staticmethod
    def _is_learned(seen: Observation) -> bool:
        is_data = seen.role == "passed" and seen.scope is None
        return is_data or seen.leaf.section == "parameters" or bool(seen.leaf.requires_grad)

    def _rough_table(self, seen: Observation) -> Observation | None:
        """For a module that only turns frequencies into a table of cosines: what is rounded too early, if anything."""
        call, leaf = seen.call, seen.leaf
        if call.kind != "module" or call.record.parameters or not call.record.buffers:
            return None
        vectors = (one for one in call.tensors("buffers") if len(one.shape) == 1 and is_float(one.dtype))
        frequencies = next((one for one in vectors if leaf.shape[-1:] in ([one.size], [2 * one.size])), None)
        if leaf.statistics[0] != 1.0 or frequencies is None or seen.golden is None:
            return None
        stored = self._trace.at.get(frequencies)
        if stored is not None and stored.error > _ANGLE_ERROR:
            return stored
        # A table that only one run rounds at the end is off by up to that rounding.
        final = max(roundoff(leaf.dtype), roundoff(seen.golden.dtype)) * (
            1.25 if leaf.dtype != seen.golden.dtype else 0.25
        )
        return seen if seen.error > max(_ANGLE_ERROR, final) else None

    def _small_factor(self, seen: Observation) -> Finding | None:
        """Rounding has no direction, so a common factor stands out well below the usual tolerance."""
        noise = 3 * max(seen.inherited, seen.background) + 1.5 * self._tolerance.roundoff
        if seen.is_suspect or seen.error <= noise or seen.allowed > seen.rounding or seen.role in ("weight", "state"):
            return None
        if seen.target is None or seen.golden is None or seen.leaf.size < 64 or seen.of_weight:
            return None
        is_factor = constant_factor(seen.target, seen.golden, seen.error) is not None
        return Finding(seen) if is_factor and self._escapes(seen, noise) else None
