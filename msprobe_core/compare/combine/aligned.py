"""Diagnose two runs that were assembled from their pieces, and say of each cause where in those it lies."""

from collections.abc import Callable
from dataclasses import replace

from msgspec import structs

from msprobe_core.compare.align.alignment import Alignment
from msprobe_core.compare.combine.diagnosis import Diagnosis, Rules
from msprobe_core.compare.combine.findings import Candidate, Findings
from msprobe_core.compare.pair.pairing import Overrides
from msprobe_core.compare.pair.run import Side
from msprobe_core.compare.rules.layout.explain import cause_after_the_model, causes_without_a_tensor, explain
from msprobe_core.compare.verdict import Cause, Change
from msprobe_core.plugins import Plugins


class AlignedDiagnosis(Diagnosis):
    def __init__(self, alignment: Alignment, plugins: Plugins, rules: Rules) -> None:
        overrides = _with_mapping(alignment.overrides, rules.overrides)
        super().__init__(alignment.target, alignment.golden, plugins, replace(rules, overrides=overrides))
        self.alignment, self.layout = alignment, alignment.layout
        self._is_accounted_for = False
        self.findings = [
            (finding, explained) for finding, cause in self.findings if (explained := self._explained(cause))
        ]

    def complete(self, findings: Findings) -> None:
        """Add to what `condense` has made of this diagnosis."""
        alignment, step = self.alignment, findings.part.step
        ranks = {(cause.record, cause.row): cause.rank for _, cause in self.findings}
        unlike_data = causes_without_a_tensor(alignment)
        candidates = [Candidate(cause, True, 0.0) for cause in unlike_data]
        for candidate in findings.candidates:
            rank = ranks.get((candidate.cause.record, candidate.cause.row))
            cause = self._explained(candidate.cause) if rank is None else structs.replace(candidate.cause, rank=rank)
            candidates += [candidate._replace(cause=cause)] if cause else []
        if (after := cause_after_the_model(alignment, logits_agree=not candidates)) is not None:
            candidates.append(Candidate(after, True, 1.0))
        if alignment.log_probs is not None and alignment.log_probs.result is not None:
            findings.part.results["log_probs"] = alignment.log_probs.result
            findings.part.differs |= alignment.log_probs.result.error > 0
            findings.part.note_change(Change("the log-probabilities", alignment.log_probs.result.error))
        if unlike_data or after is not None:
            findings.part.unmeasured = "the runs differ before or after the model"
        firsts: dict[tuple[str, str, str], Candidate] = {}  # a rule may lay several layers' errors to one module
        for candidate in candidates:
            cause = structs.replace(candidate.cause, step=step)
            firsts.setdefault((cause.module, cause.phase, cause.rule), candidate._replace(cause=cause))
        findings.candidates = list(firsts.values())
        findings.layout, findings.needs_layout = alignment.layout, alignment.is_needed
        findings.doubts += [doubt for doubt in self.doubts if doubt not in findings.doubts]
        if not unlike_data:  # a cause about different data already explains these doubts
            findings.doubts[:0] = alignment.doubts
        findings.notes[:0] = alignment.notes
        findings.environment.pop("world_size", None)

    def _explained(self, cause: Cause) -> Cause | None:
        """None for a gradient whose error an earlier cause has accounted for, along with all others."""
        explained, is_general = explain(self.alignment, cause, self.doubts)
        if self._is_accounted_for and cause.phase != "forward":
            return None
        self._is_accounted_for |= is_general
        return explained


def _with_mapping(
    assembled: Overrides, mapping: Callable[[Side, Side], Overrides] | None
) -> Callable[[Side, Side], Overrides]:
    """The mapping files have already decided which modules were assembled for each other. Their rows still count."""
    if mapping is None:
        return lambda *_: assembled
    return lambda *sides: Overrides(assembled.calls, {**assembled.rows, **mapping(*sides).rows})
