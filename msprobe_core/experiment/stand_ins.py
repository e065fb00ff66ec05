"""Find the faults that a quantised runner's noise hides.

It runs again, with the other model's outputs standing in for those of its quantised layers. All else in it then works
on exact values, and is diagnosed as in a plain model.
"""

from collections.abc import Collection, Hashable
from typing import Any

from msgspec.structs import replace

from msprobe_core.compare.combine.attention import add_attention_reasons
from msprobe_core.compare.combine.diagnosis import Diagnosis, Rules
from msprobe_core.compare.combine.findings import MAY_HIDE, Candidate, condense
from msprobe_core.compare.combine.outcomes import BEYOND_BOUND
from msprobe_core.compare.graph.nodes import Observation
from msprobe_core.compare.pair.pairing import Overrides
from msprobe_core.compare.pair.run import INPUTS, Side, value_of
from msprobe_core.compare.verdict import Cause, Verdict
from msprobe_core.dump.records import Call, Dump, Leaf
from msprobe_core.experiment.runner import ModuleOutput
from msprobe_core.io.phrases import first_of
from msprobe_core.numerics.dtypes import Array, numpy_dtype
from msprobe_core.plugins import Plugins
from msprobe_core.record.building.builder import DumpBuilder
from msprobe_core.record.building.quantised import Quantiser
from msprobe_core.record.building.records import AddedCall
from msprobe_core.record.collectors import LiveRecord

STILL_HIDES = "a fault that changes values by less than quantisation does may hide: compare the unquantised model too"
_OF_FIRST_RUN = ("quantiser", "rewritten_call")


class StandInBuilder(DumpBuilder):
    """It leaves out the weights and the ops of the layers at `paths`, whose outputs do not come from them."""

    paths: Collection[str] = ()

    def add_call(self, path: str, op: str, inputs: Any, outputs: Any, *args: Any, **facts: Any) -> AddedCall:
        if path not in self.paths:
            return super().add_call(path, op, inputs, outputs, *args, **facts)
        steps = (facts.get("quantised") or Quantiser()).output
        return super().add_call(path, op, inputs, outputs, quantised=Quantiser(output=steps) if steps else None)

    def add_op(self, path: str | None, *args: Any, **facts: Any) -> AddedCall:
        if path in self.paths:
            return AddedCall(LiveRecord("", {}), path)
        return super().add_op(path, *args, **facts)


class StandIns:
    """For the quantised layers of the target (0) or the golden model (1), from the diagnosis of the plain runs."""

    def __init__(self, diagnosis: Diagnosis, which: int) -> None:
        self._diagnosis, self._which = diagnosis, which
        ours, self._theirs = diagnosis.pairing.sides[which].dump, diagnosis.pairing.sides[1 - which].dump
        modules = (call for call in self._theirs.calls if call.kind == "module" and not call.is_backward)
        self._saved = {_content(leaf): leaf for call in modules for leaf in call.tensors(*INPUTS, "output")}
        layers = diagnosis.quantisation.layers
        self.outputs: dict[ModuleOutput, Array] = {}
        self._target_paths: set[str] = set()
        for path in dict.fromkeys(call.module for call, pair in layers.items() if pair.in_target != bool(which)):
            calls = [call for call in ours.calls if call in layers and call.module == path]
            arrays = [array for call in calls if (array := self._stand_in(call)) is not None]
            if path and len(arrays) == len(calls):
                self.outputs.update({ModuleOutput(path, number, 0): array for number, array in enumerate(arrays)})
                self._target_paths.update((layers[call].target_call or call).module for call in calls)
        self.paths = {output.path for output in self.outputs}
        self._left = sorted({call.module or "the model" for call in layers} - self.paths)

    def conclude(self, again: Dump, plugins: Plugins, verdict: Verdict) -> list[str]:
        """Add the causes that the run with the stand-ins shows. Returns notes on what it cannot show."""
        target, golden = (self._theirs, again) if self._which else (again, self._theirs)
        rules = Rules(overrides=self._modules_as_before, stand_ins=frozenset(self._target_paths))
        diagnosis = Diagnosis(target, golden, plugins, rules)
        findings = condense(diagnosis, 0, 0, with_weights=False)
        findings.candidates = [own for own in findings.candidates if _is_outside_quantiser(own, diagnosis)]
        add_attention_reasons(findings, diagnosis)
        self._merge(verdict, self._with_first_names([own.cause for own in findings.candidates], again))
        if not (verdict.causes or diagnosis.quantisation):
            verdict.doubts += [doubt for doubt in findings.doubts if doubt.reason == BEYOND_BOUND]
        if verdict.causes:
            return []
        if any(call.module in self._target_paths for call in diagnosis.pairing.unpaired[0] if call.kind == "module"):
            return [STILL_HIDES]
        if MAY_HIDE not in findings.notes:
            return []
        place = f"after {first_of(self._left, 3)}" if self._left else "in a call whose output is quantised"
        return [f"{place}, {STILL_HIDES}"]

    def _modules_as_before(self, target: Side, golden: Side) -> Overrides:
        """Their weights have helped to pair them, and the second dump lacks those."""
        ours, theirs = ({call.name: call for call in side.calls if call.kind == "module"} for side in (target, golden))
        names = ((call.name, other.name) for call, other in self._diagnosis.pairing.partner.items())
        return Overrides({ours[name]: theirs[other] for name, other in names if name in ours and other in theirs})

    def _stand_in(self, call: Call) -> Array | None:
        """None unless the other run has the same quantities going in and coming out, and has saved the output."""
        values, outputs = self._diagnosis.graph.values[self._which], call.tensors("output")
        made = values.get(value_of(outputs[0])) if len(outputs) == 1 else None
        if not isinstance(made, Observation) or made.is_hidden or made.difference.relation or made.is_beyond_bound:
            return None
        if any(
            values.get(value_of(leaf)) in self._diagnosis.quantisation.moved.values for leaf in call.tensors(*INPUTS)
        ):
            return None
        other = made.target if self._which else made.golden
        saved = other and self._saved.get(_content(other))
        array = None if saved is None else self._theirs.values(saved)
        if array is None or array.size != outputs[0].size:
            return None
        return array.reshape(outputs[0].shape).astype(numpy_dtype(outputs[0].dtype))

    def _with_first_names(self, causes: list[Cause], again: Dump) -> list[Cause]:
        """The second dump lacks the layers' ops, so it numbers the others differently."""
        first = self._diagnosis.pairing.sides[self._which].dump.calls
        kept = (call for call in first if not (call.is_backward or (call.kind == "api" and call.module in self.paths)))
        names = {call.name: original.name for call, original in zip(again.calls, kept)}
        renamed = []
        for cause in causes:
            fields = ("golden_record", "golden_row") if self._which else ("record", "row")
            record, row = (getattr(cause, field) for field in fields)
            if record in names:
                cause = replace(cause, **dict(zip(fields, (names[record], row.replace(record, names[record])))))
            renamed.append(cause)
        return renamed

    def _merge(self, verdict: Verdict, found: list[Cause]) -> None:
        """Where both runs blame a module, the second has the more exact reason."""
        modules = {cause.module for cause in found}
        kept = [cause for cause in verdict.causes if cause.module not in modules or cause.rule in _OF_FIRST_RUN]
        places = {call.name: call.index for call in self._diagnosis.target.calls}
        if found:
            verdict.causes = sorted([*kept, *found], key=lambda cause: places.get(cause.record, len(places)))


def _is_outside_quantiser(candidate: Candidate, diagnosis: Diagnosis) -> bool:
    """Ops that still round their results to steps can give an error within its bound a direction, or a few rows."""
    cause = candidate.cause
    if cause.rule in _OF_FIRST_RUN:
        return False
    return candidate.certain or not diagnosis.quantisation or cause.output_error > cause.evidence.get("bound", 0.0)


def _content(leaf: Leaf) -> Hashable:
    """The same for a tensor and its reshapes."""
    return leaf.size, leaf.norm, tuple(leaf.tensor.fingerprint or ())
