"""Checks that need no threshold: each trainable parameter gets a gradient and moves, and tied ones stay tied."""

from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from msprobe_core.monitor.sampling.samples import Sample, Sampler
from msprobe_core.monitor.sampling.selection import Model, ModelPart
from msprobe_core.monitor.sampling.weights import WeightStep
from msprobe_core.numerics.dtypes import canonical_dtype, roundoff
from msprobe_core.numerics.summary import Summary

# A symptom must last this many recorded steps, since healthy runs show it briefly:
# behind two zero-initialised layers (adaLN-Zero) the gradient is zero for two steps.
_SHORT_PATIENCE = 3
# An update too small for the weight's dtype is normal early in a warm-up, and a router may pass an expert over.
_LONG_PATIENCE = 100
# Momentum and clipping make an update smaller than the rate times the gradient, but not this many times.
_MARGIN = 16


class ParameterFinding(NamedTuple):
    kind: str
    part: ModelPart
    step: int
    """Where it began, which may be some steps before it was certain."""
    message: str


class _Symptom(NamedTuple):
    kind: str
    patience: int
    message: str


@dataclass
class _Streak:
    finding: ParameterFinding
    patience: int
    length: int = 0


class Progress:
    """Reports a parameter once, at the step where it stopped learning."""

    def __init__(self, checks: Collection[str], initial: dict[ModelPart, Summary | None]) -> None:
        self._kinds = {kind for kind, check in (("no_grad", "gradients"), ("no_update", "updates")) if check in checks}
        self._last = initial
        self._was_trainable = {part for part in initial if part.value.requires_grad}
        self._streaks: dict[ModelPart, _Streak] = {}
        self._reported: set[ModelPart] = set()

    def check(self, number: int, steps: Sequence[WeightStep]) -> Iterator[ParameterFinding]:
        gradients = [step.gradient.summary for step in steps if step.gradient and step.gradient.summary]
        # A loss scaler skips a step with NaN or Inf, and a warm-up may begin at a rate of zero.
        idle = not all(summary.finite for summary in gradients) or {step.rate for step in steps} - {None} == {0}
        largest = max(map(_magnitude, gradients), default=0.0)
        is_routing = any(_is_expert(step.part) and _has_gradient(step) for step in steps)
        for step in reversed(steps):  # the layer nearest to the loss is the one that cut off the others
            part, now = step.part, step.master.summary if step.master else None
            moved = now is not None and (now != self._last.get(part) or not now.finite)
            self._last[part] = now
            if step.trainable:
                self._was_trainable.add(part)
            if idle or part in self._reported:
                continue
            symptom = self._symptom(step, moved, largest)
            if symptom is None or symptom.kind not in self._kinds:
                self._streaks.pop(part, None)
                continue
            if symptom.kind == "no_grad" and step.trainable and is_routing and _is_expert(part):
                symptom = symptom._replace(patience=_LONG_PATIENCE)
            finding = ParameterFinding(symptom.kind, part, number, f"{part.name} {symptom.message}.")
            streak = self._streaks.setdefault(part, _Streak(finding, symptom.patience))
            streak.length += 1
            if streak.length >= symptom.patience:
                self._reported.add(part)
                yield finding._replace(step=self._streaks.pop(part).finding.step)

    def unsettled(self) -> list[ParameterFinding]:
        """At the end of the run: the symptoms that one more step would have confirmed."""
        streaks, self._streaks = self._streaks, {}
        return [streak.finding for streak in streaks.values() if streak.length + 1 == streak.patience]

    def _symptom(self, step: WeightStep, moved: bool, largest: float) -> _Symptom | None:
        if not step.trainable:
            if step.part in self._was_trainable and step.rate is not None:
                return _Symptom("no_grad", 1, "was frozen during the run: its requires_grad is now False")
            return None
        if step.master is None or step.master.summary is None:
            return None
        if step.rate is None:  # another optimizer may step it
            return (
                None
                if moved
                else _Symptom("no_update", _SHORT_PATIENCE, "is trainable, but the optimizer does not hold it")
            )
        if step.gradient is None or step.gradient.summary is None:
            return _Symptom("no_grad", _SHORT_PATIENCE, "gets no gradient: it is unused, or cut off from the loss")
        gradient = _magnitude(step.gradient.summary)
        if not gradient:
            # A shard of an embedding may hold only rows that no batch has used.
            whole = tuple(step.gradient.shape or ()) == tuple(step.part.value.shape)
            return _Symptom("no_grad", _SHORT_PATIENCE, "gets a gradient of all zeros") if whole else None
        if moved or gradient < _MARGIN * _roundoff(step.gradient) * largest:  # noise, as for the bias of a key
            return None
        if not step.rate:
            return _Symptom("no_update", _SHORT_PATIENCE, "does not move: its learning rate is 0")
        if step.rate * min(gradient, 1) > _MARGIN * _roundoff(step.master) * _magnitude(step.master.summary):
            return _Symptom("no_update", 1, "has a gradient, but the optimizer's step left it unchanged")
        return _Symptom(
            "no_update", _LONG_PATIENCE, f"does not move: its updates are too small for {step.master.dtype}"
        )


class Ties:
    """Parameters that were one piece of memory when monitoring began."""

    def __init__(self, sampler: Sampler, model: Model) -> None:
        self._sampler = sampler
        first: dict[Hashable, ModelPart] = {}
        pairs = [(first.setdefault(sampler.framework.memory(slot.value), slot), slot) for slot in model.slots]
        self._pairs = [(a, b) for a, b in pairs if a is not b]
        self._parted: dict[tuple[ModelPart, ModelPart], list[Sample]] = {}

    def take(self) -> list[Sample]:
        """Sample the pairs that are no longer one. They pass for as long as their values agree."""
        sampler, self._parted = self._sampler, {}
        for pair in self._pairs:
            a, b = (sampler.hooks.parameters(slot.owner).get(slot.path.rpartition(".")[2]) for slot in pair)
            if a is not None and b is not None and sampler.framework.memory(a) != sampler.framework.memory(b):
                self._parted[pair] = [sampler.take("untied", 0, "", value, ops=()) for value in (a, b)]
        return [sample for samples in self._parted.values() for sample in samples]

    def check(self, number: int) -> Iterator[ParameterFinding]:
        for (first, second), (a, b) in self._parted.items():
            if a.summary != b.summary:
                self._pairs.remove((first, second))
                yield ParameterFinding(
                    "untied", second, number, f"{second.name} was tied to {first.name}, and now differs."
                )


def _is_expert(part: ModelPart) -> bool:
    return "expert" in part.path.lower()


def _has_gradient(step: WeightStep) -> bool:
    return step.gradient is not None and step.gradient.summary is not None and _magnitude(step.gradient.summary) > 0


def _magnitude(summary: Summary) -> float:
    return max(summary.max, -summary.min)


def _roundoff(sample: Sample) -> float:
    return roundoff(canonical_dtype(sample.dtype or ""))
