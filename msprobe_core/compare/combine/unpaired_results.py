"""Account for the results that have no partner: what a model returns, and what the program computes from that."""

from collections.abc import Container, Iterator
from functools import cached_property

from msprobe_core.account import Doubt
from msprobe_core.compare.combine.diagnosis import Diagnosis
from msprobe_core.compare.graph.nodes import Observation
from msprobe_core.compare.pair.ends import is_used_later, last_values
from msprobe_core.compare.pair.estimate import estimate
from msprobe_core.compare.pair.run import INPUTS, Side, value_of
from msprobe_core.compare.predict.gradients import incoming_norm
from msprobe_core.compare.predict.rounding import jump_bound, result_bound
from msprobe_core.dump.records import Call, Leaf

_MOST_CANDIDATES = 200  # of the other run's last values, among which a result's equal is sought


def unpaired_results(diagnosis: Diagnosis) -> list[Doubt]:
    """The first result that was neither compared nor excused, if there is one."""
    if not all(side.is_whole for side in diagnosis.pairing.sides):
        return []
    target, golden = _RunResults(diagnosis, 0), _RunResults(diagnosis, 1)
    for run, other in ((target, golden), (golden, target)):
        for message in (*run.unchecked_passes(), *run.unchecked_outputs(other), *run.unchecked_ends(other)):
            return [Doubt("unpaired_result", message, "record the same work in both")]
    for value, kind in diagnosis.results.items():
        if kind in ("outputs", "loss") and _lacks_values(value):
            message = f"a dump lacks the values of {value.leaf.row}, which is a result"
            return [Doubt("result_without_values", message, "convert it to a plain dense tensor")]
    return []


def _lacks_values(result: Observation) -> bool:
    leaves = [leaf for leaf in (result.target, result.golden) if leaf and leaf.is_tensor and leaf.size]
    return result.difference.relation == "unknown" and any(leaf.origin and leaf.tensor.max is None for leaf in leaves)


class _RunResults:
    def __init__(self, diagnosis: Diagnosis, which: int) -> None:
        pairing = self._pairing = diagnosis.pairing
        self._name = ("target", "golden run")[which]
        self._is_golden = bool(which)
        self._side = pairing.sides[which]
        self._partners = (pairing.partner, pairing.reverse)[which]
        self._nodes = diagnosis.graph.values[which]
        self._roundoff = diagnosis.precision.roundoff
        self._outermost = self._side.children.get(None, [])

    def unchecked_passes(self) -> Iterator[str]:
        side = self._side
        for call in self._outermost:
            last = side.last_inside(call)
            # The target may make extra passes, such as a warm-up. Only one that has a backward pass needs a partner.
            is_needed = self._is_golden or call.backward or last.backward
            is_model = call.kind == "module" and not call.module and last.tensors("output")
            if is_model and is_needed and not _has_partner(side, call, self._partners):
                yield f"{call.name} is in the {self._name} only, so its result is unchecked"

    def unchecked_outputs(self, other: "_RunResults") -> Iterator[str]:
        for call in self._outermost:
            partner = self._partners.get(call)
            if call.kind != "module" or partner is None or partner.form.output is None:
                continue
            paired = {leaf for pair in self._pairing.leaves(partner if self._is_golden else call) for leaf in pair}
            nulls = {leaf.path for leaf in partner.nulls}
            for leaf in call.tensors("output"):
                if leaf.path in nulls and self._is_golden:
                    yield f"{call.name} returns a tensor as {leaf.path} in the golden run, and None here"
                elif leaf not in paired and not self._is_spare_output(leaf, partner, other):
                    yield f"only the {self._name} returns {leaf.row}, which is unchecked"

    def _is_spare_output(self, output: Leaf, partner: Call, other: "_RunResults") -> bool:
        """Whether an output without a partner is checked in another place, or is one that the other run cannot show."""
        if not output.size or is_used_later(self._side, output):
            return True
        if other._side.dump.holds("chosen_outputs") and not self._side.dump.holds("chosen_outputs"):
            return True  # an export has the outputs that it was asked for
        if self._is_compared(output) and output.call.op != partner.op:
            return True  # a port need not return the hidden states that the original does
        if _count_objects(partner) > _count_objects(output.call):
            return True  # a cache that one library keeps in tensors, and the other in an object
        if output.size == 1 and (self._side.has_backward or self._side.dump.framework != other._side.dump.framework):
            return True  # a loss: a wrong one shows in the gradients, and a port may lack it
        return other._has_equal(output)

    def unchecked_ends(self, other: "_RunResults") -> Iterator[str]:
        if self._side.has_backward != other._side.has_backward:
            return
        for end in self._unmatched_ends(other):
            made = f"{end.call.name} at {end.call.source}" if end.call.source else end.call.name
            if not _is_number(end):
                if not self._side.has_backward:
                    yield f"only the {self._name} ends in {made}, which is unchecked"
            elif (last := self._continued(end, other)) is not None:
                yield f"the {self._name} goes on from {last:.4g}, where the other ends, to {_number(end):.4g} in {made}"
            elif not self._side.has_backward and (others := other._unmatched_ends(self)):
                yield f"the {self._name} ends in {made}, and the other in {others[0].call.name}, which differ"
            # A number that only one run computes from compared values is logging.

    def _unmatched_ends(self, other: "_RunResults") -> list[Leaf]:
        return [end for end in self._ends if not self._is_compared(end) and not other._has_equal(end)]

    def _continued(self, end: Leaf, other: "_RunResults") -> float | None:
        """The number in which the other run ends, if this run computes another from it: `loss / count`, `loss + 1`."""
        others_ends = {value_of(leaf) for leaf in other._ends if _is_number(leaf)}
        pairs = ((value.target, value.golden) for value in self._nearest_compared(end))
        lasts = []
        for ours, theirs in (pair[::-1] if self._is_golden else pair for pair in pairs):
            if ours and theirs and value_of(theirs) in others_ends:
                is_scaled = not self._is_near(incoming_norm(ours.call), incoming_norm(theirs.call))
                if is_scaled and not self._has_only_zero_gradients():
                    return None  # the loss is scaled, and the gradients that the optimizer receives judge that
                lasts.append(_number(theirs))
        # One run may add up the losses that the other differentiates one by one.
        return None if not lasts or self._is_near(sum(lasts), _number(end)) else sum(lasts)

    def _has_only_zero_gradients(self) -> bool:
        """Then they are equal whatever the loss is multiplied by."""
        records = [call for call in self._side.dump.calls if call.kind == "parameters_grad"]
        return bool(records) and not any(leaf.norm for call in records for leaf in call.tensors("output"))

    def _nearest_compared(self, end: Leaf) -> list[Observation]:
        found: dict[Observation, None] = {}
        calls = [end.call]
        for call in calls:
            for value in map(value_of, call.tensors(*INPUTS)):
                node, made = self._nodes.get(value), self._side.producers.get(value)
                if isinstance(node, Observation):
                    found[node] = None
                elif made is not None and made.call.parent is None and made.call not in calls:
                    calls.append(made.call)
        return list(found)

    def _is_compared(self, leaf: Leaf) -> bool:
        return isinstance(self._nodes.get(value_of(leaf)), Observation)

    def _has_equal(self, result: Leaf) -> bool:
        """Whether this run, too, has the other's `result` among its outputs and the values that follow them."""
        if result.is_float:
            limit = result_bound(self._roundoff)
        else:
            limit = jump_bound(self._roundoff, result.size, 0.0)
        alike = [leaf for leaf in self._outer_values if (leaf.size, leaf.is_float) == (result.size, result.is_float)]
        differences = (estimate(leaf, result) for leaf in alike[-_MOST_CANDIDATES:])
        return any(not difference.relation and difference.error <= limit for difference in differences)

    def _is_near(self, first: float, second: float) -> bool:
        return abs(first - second) <= result_bound(self._roundoff) * max(abs(first), abs(second))

    @cached_property
    def _ends(self) -> list[Leaf]:
        return last_values(self._side)

    @cached_property
    def _outer_values(self) -> list[Leaf]:
        calls = (self._side.last_inside(call) for call in self._outermost if not call.region)
        return [leaf for call in calls for leaf in call.tensors("output")]


def _count_objects(call: Call) -> int:
    """Those of its outputs whose content was not recorded."""
    return sum(leaf.plain.type == "opaque" for leaf in call.leaves if leaf.section == "output" and leaf.plain)


def _is_number(leaf: Leaf) -> bool:
    return leaf.size == 1 and leaf.is_float


def _number(leaf: Leaf) -> float:
    return leaf.tensor.mean or 0.0


def _has_partner(side: Side, call: Call, paired: Container[Call]) -> bool:
    """Whether the call has one, or any call inside it."""
    return call in paired or any(_has_partner(side, child, paired) for child in side.children.get(call, ()))
