"""What one step of one rank contributes to the verdict. It is small, and crosses process boundaries."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec

from msprobe_core.compare.align.exchanges import Exchange, contributions, exchanges
from msprobe_core.compare.combine.diagnosis import Diagnosis
from msprobe_core.compare.combine.updates import Weight, weights_of
from msprobe_core.compare.graph.nodes import Observation
from msprobe_core.compare.verdict import Cause, Coverage, Outcome, Part
from msprobe_core.dump.records import Call, Dump
from msprobe_core.ops.traits import Trait, traits_of

_ENOUGH_COVERED = 0.5  # of one run's calls; the other run may have made extra passes
_UNEXPLAINED = 0.1  # an output this far off in float32 is not close, even if no one call is to blame


class Candidate(NamedTuple):
    """A cause, unless another rank or an earlier step explains it."""

    cause: Cause
    certain: bool
    progress: float
    """How far into its step it lies, from 0 to 1."""
    exchange: Exchange | None
    """The communication that delivered the difference."""
    drifted: bool = False
    """Whether it is a trained weight that differs. Where an earlier step was compared, the update is judged instead."""


@dataclass
class Findings:
    part: Part
    candidates: list[Candidate] = field(default_factory=list)
    sent: dict[Exchange, float] = field(default_factory=dict)
    """The error of this rank's contribution to each communication."""
    weights: dict[tuple[str, str], Weight] = field(default_factory=dict)
    methods: Counter[str] = field(default_factory=Counter)
    notes: list[str] = field(default_factory=list)
    environment: dict[str, tuple[Any, Any]] = field(default_factory=dict)
    drift: str = ""
    """Why the part is not close if no cause remains once all steps and ranks are judged."""
    update_hints: list[str] = field(default_factory=list)
    """How the two optimizer steps differ, which explains a wrong update but does not prove one."""


def condense(diagnosis: Diagnosis, step: int, rank: int, with_weights: bool = True) -> Findings:
    """The weights are needed only where another step is compared too."""
    ours, theirs = diagnosis.pairing.unpaired()
    paired = sum(not call.is_frame for call in diagnosis.pairing.partner)
    final = _final_outputs(diagnosis)
    largest = max((seen.error for seen in final), default=0.0)
    doubts = _doubts(diagnosis)
    outcome: Outcome = "inconclusive" if doubts else "close"
    if not doubts and not any(seen.error and not seen.excused for seen in diagnosis.observations):
        outcome = "close" if any(seen.error for seen in final) else "identical"
    part = Part(
        step=step,
        rank=rank,
        verdict=outcome,
        coverage=Coverage(paired, len(ours), len(theirs)),
        largest_error=largest,
        target_only=[call.name for call in ours],
        golden_only=[call.name for call in theirs],
    )
    met = exchanges(diagnosis.target, rank)
    return Findings(
        part=part,
        candidates=_candidates(diagnosis, met, step, rank),
        sent={exchange: _sent_error(diagnosis, call) for call, exchange in met.items()},
        weights=weights_of(diagnosis) if with_weights else {},
        methods=diagnosis.methods(),
        notes=doubts + _remarks(diagnosis),
        environment=_environment_differences(diagnosis.target, diagnosis.golden),
        drift=_drift(diagnosis, largest),
        update_hints=_update_hints(diagnosis) if with_weights else [],
    )


def _final_outputs(diagnosis: Diagnosis) -> list[Observation]:
    leaves = (leaf for call in diagnosis.pairing.target.last_calls for leaf in call.tensors("output"))
    return [seen for leaf in leaves if (seen := diagnosis.observation(leaf))]


def _update_hints(diagnosis: Diagnosis) -> list[str]:
    hints = [one.message for call, found in diagnosis.objections.items() if call.kind == "optimizer" for one in found]
    sides = diagnosis.pairing.target, diagnosis.pairing.golden
    ours, theirs = ({call.region for call in side.calls} for side in sides)
    if "optimizer" in ours & theirs and "clip_grad" in ours ^ theirs:
        hints.append(f"only {'this' if 'clip_grad' in ours else 'the golden'} run clips its gradients")
    return hints


def _environment_differences(target: Dump, golden: Dump) -> dict[str, tuple[Any, Any]]:
    ours, theirs = dict(target.environment), dict(golden.environment)
    for environment, dump in ((ours, target), (theirs, golden)):
        if "version" in environment:
            environment["framework"] = f"{dump.framework} {environment.pop('version')}"
    return {key: (value, theirs[key]) for key, value in ours.items() if theirs.get(key, value) != value}


def _candidates(diagnosis: Diagnosis, met: dict[Call, Exchange], step: int, rank: int) -> list[Candidate]:
    places = {seen: place for place, seen in enumerate(diagnosis.observations)} if diagnosis.findings else {}
    found = [
        Candidate(cause, certain, places[seen] / len(places), _delivery(seen, met), seen.role == "state")
        for (seen, certain, *_), cause in diagnosis.findings
    ]
    for call, objections in diagnosis.objections.items():
        messages = [objection.message for objection in objections if objection.decisive]
        if call.kind == "optimizer" and messages:
            other = diagnosis.pairing.partner[call]
            cause = Cause(
                phase="optimizer",
                module="",
                record=call.name,
                golden_record=other.name,
                source=call.source,
                golden_source=other.source,
                input_error=0.0,
                output_error=0.0,
                message="the optimizer's " + "; ".join(messages),
            )
            found = [one for one in found if one.cause.phase != "optimizer"]  # the ops of its step only show the effect
            found.append(Candidate(cause, True, 1.0, None))
    return [one._replace(cause=msgspec.structs.replace(one.cause, step=step, rank=rank)) for one in found]


def _delivery(seen: Observation, met: dict[Call, Exchange]) -> Exchange | None:
    if seen.role == "result" and seen.call in met:
        return met[seen.call]
    if seen.phase != "backward" or seen.target is None:
        return None
    # A custom function may communicate in its backward pass: that record comes just before its own.
    index = seen.target.call.index
    return next((exchange for call, exchange in met.items() if 0 < index - call.index <= 3), None)


def _sent_error(diagnosis: Diagnosis, call: Call) -> float:
    if call.in_backward:  # not paired: take the gradients that were being passed on around it
        near = diagnosis.target.calls[max(0, call.index - 8) : call.index + 4]
        leaves = [leaf for record in near if record.is_backward for leaf in record.tensors("input")]
    else:
        leaves = contributions(call)
    return max((seen.level for leaf in leaves if (seen := diagnosis.observation(leaf))), default=0.0)


def _doubts(diagnosis: Diagnosis) -> list[str]:
    """Why finding no cause would not be an all-clear."""
    doubts = [
        f"the {name} dump is incomplete: {problem}"
        for name, dump in (("target", diagnosis.target), ("golden", diagnosis.golden))
        for problem in dump.problems
    ]
    if not diagnosis.methods():
        doubts.append(f"no tensor could be compared: {_why_nothing(diagnosis.target, diagnosis.golden)}")
    elif (covered := _covered(diagnosis)) < _ENOUGH_COVERED:
        doubts.append(f"only {covered:.0%} of the calls could be paired")
    return doubts


def _drift(diagnosis: Diagnosis, largest: float) -> str:
    if largest <= _UNEXPLAINED or diagnosis.tolerance.is_lenient:
        return ""
    if any(seen.excused and seen.error for seen in diagnosis.observations):
        return ""
    if any(finding.seen.role == "state" for finding, _ in diagnosis.findings):
        return f"the outputs differ by {largest:.1e} because the weights have drifted apart: compare earlier steps"
    return f"the outputs differ by {largest:.1e}, but the error grows too gradually to blame one call"


def _why_nothing(*dumps: Dump) -> str:
    if any(dump.header.task == "structure" for dump in dumps):
        return "the task structure records none, so see the unpaired calls"
    if not all(dump.calls for dump in dumps):
        return "a dump has no records"
    levels = {dump.level for dump in dumps}
    return "the levels have no calls in common" if len(levels) > 1 else "no call has a partner with values"


def _covered(diagnosis: Diagnosis) -> float:
    """The share of calls that are paired, or have no weights and lie inside such a call, in the better covered run."""
    pairing = diagnosis.pairing
    shares = []
    for side, paired in ((pairing.target, pairing.partner), (pairing.golden, pairing.reverse)):
        covered: set[Call | None] = set()
        for call in reversed(side.calls):
            if (call in paired and call.leaves) or (call.parent in covered and not call.record.parameters):
                covered.add(call)
        with_data = [call for call in side.calls if call.leaves]
        shares.append(sum(call in covered for call in with_data) / len(with_data) if with_data else 1.0)
    return max(shares)


def _remarks(diagnosis: Diagnosis) -> list[str]:
    target, golden = diagnosis.target, diagnosis.golden
    remarks = [
        f"the target has {key} {getattr(target.header, key)} and the golden run {key} {getattr(golden.header, key)}:"
        " only what both hold was compared"
        for key in ("task", "level")
        if getattr(target.header, key) != getattr(golden.header, key)
    ]
    if diagnosis.pairing.target.has_backward != diagnosis.pairing.golden.has_backward:
        remarks.append("only one run has a backward pass, so gradients were left out")
    matrices = [seen for seen in diagnosis.observations if seen.role == "weight" and len(seen.leaf.shape) > 1]
    if len(matrices) > 2 and all(seen.error > 0.5 for seen in matrices) and diagnosis.findings:
        remarks.append("every weight differs: start both runs from the same checkpoint or the same seed")
    if diagnosis.loss_scale != 1:
        remarks.append(f"the target's gradients were divided by a loss scale of {diagnosis.loss_scale:g}")
    if unreadable := diagnosis.ruler.unreadable:
        name, reason = next(iter(unreadable.items()))
        remarks.append(f"{len(unreadable)} tensor files were unreadable, so summaries stood in ({name}: {reason})")
    seen = next((one for one in diagnosis.observations if one.excused and one.error), None)
    if seen is not None and Trait.UNINITIALISED not in traits_of(diagnosis.pairing.target.op(seen.call)):
        remarks.append(f"a near tie was broken differently in {seen.call.name}; what follows from it was not blamed")
    shared = (one for one in diagnosis.observations if one.target and one.golden and not one.excused)
    if seen := next(
        (one for one in shared if one.leaf.tensor.nonfinite and "nan" in one.leaf.nonfinite and not one.error), None
    ):
        remarks.append(f"both runs have NaN from {seen.call.name} on; `msprobe overflow_check` finds its origin")
    return remarks
