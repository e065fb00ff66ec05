"""What one step of one rank contributes to the verdict. It is small, and crosses process boundaries."""

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec

from msprobe_core.account import Doubt
from msprobe_core.compare.align.exchanges import Exchange, contributions, exchanges
from msprobe_core.compare.blame.pooled_weights import pooled_weights
from msprobe_core.compare.blame.updates import blame_step
from msprobe_core.compare.blame.weights import ComparedWeight, WeightKey, weights_of
from msprobe_core.compare.combine.changes import note_changes
from msprobe_core.compare.combine.completeness import missing_work
from msprobe_core.compare.combine.diagnosis import Diagnosis
from msprobe_core.compare.combine.isolation import IsolatedRun
from msprobe_core.compare.combine.layers import Layer, estimated_layers, isolated_layers
from msprobe_core.compare.combine.outcomes import BEYOND_BOUND, GIVE_A_REFERENCE
from msprobe_core.compare.combine.stated_results import stated_results
from msprobe_core.compare.combine.step_errors import StepErrors, step_errors
from msprobe_core.compare.graph.loss_scale import clipped_norm
from msprobe_core.compare.graph.nodes import Observation
from msprobe_core.compare.pair.estimate import estimate
from msprobe_core.compare.pair.run import Side, content_of
from msprobe_core.compare.predict.update_constants import LARGEST_DRIFT_NOISE, MARGINAL
from msprobe_core.compare.rules.explain import explain_update
from msprobe_core.compare.rules.update import UpdateCase
from msprobe_core.compare.verdict import Cause, Coverage, Layout, Part
from msprobe_core.dump.records import Call

MAY_HIDE = "a fault that changes values by less than quantisation does may hide: `compare_models` finds it"


class Candidate(NamedTuple):
    """A cause, unless another rank or an earlier step explains it."""

    cause: Cause
    certain: bool
    progress: float
    """How far into its step it lies, from 0 to 1."""
    exchange: Exchange | None = None
    """The communication that delivered the difference."""
    drifted: bool = False
    """Whether it is a trained weight that differs. Where an earlier step was compared, the update is judged instead."""
    content: Hashable = None
    """What the target's tensor holds, by which another rank can know it."""
    is_movement: bool = False
    """Whether it is a weight that the optimizer moves otherwise, which the steps before this one may explain."""
    is_marginal: bool = False
    """Whether drifted weights can take a value so little beyond its bound. The steps before this one then decide."""


@dataclass
class Findings:
    part: Part
    candidates: list[Candidate] = field(default_factory=list)
    doubts: list[Doubt] = field(default_factory=list)
    sent: dict[Exchange, float] = field(default_factory=dict)
    """The error of this rank's contribution to each communication."""
    spoilt: set[Hashable] = field(default_factory=set)
    """Where communication was not recorded: the contents of the tensors that this rank's causes have made wrong."""
    weights: dict[WeightKey, ComparedWeight] = field(default_factory=dict)
    pooled: list[ComparedWeight] = field(default_factory=list)
    errors: StepErrors | None = None
    """None for a step that was isolated, or could not be compared."""
    methods: Counter[str] = field(default_factory=Counter)
    notes: list[str] = field(default_factory=list)
    environment: dict[str, tuple[Any, Any]] = field(default_factory=dict)
    layout: Layout | None = None
    needs_layout: bool = False
    """For assembled runs: whether they could not have been compared as they are."""
    update_hints: list[str] = field(default_factory=list)
    """How the two training loops differ, which explains a wrong update but does not prove one."""
    skips_update: bool = False
    """Whether a loss scaler skipped the update in one run only, so that later steps cannot be compared."""
    layers: list[Layer] = field(default_factory=list)
    quantised: dict[str, str] = field(default_factory=dict)

    @property
    def updated(self) -> list[ComparedWeight]:
        return [*self.weights.values(), *self.pooled]

    @property
    def departs(self) -> bool:
        return any(not candidate.drifted for candidate in self.candidates)

    @property
    def is_beyond_bound(self) -> bool:
        return any(doubt.reason == BEYOND_BOUND for doubt in self.doubts)


def condense(diagnosis: Diagnosis, step: int, rank: int, with_weights: bool = True) -> Findings:
    """The weights are needed only where another step is compared too, or where they have drifted before this one."""
    pairing, precision = diagnosis.pairing, diagnosis.precision
    ours, theirs = pairing.unpaired
    with_weights = with_weights or precision.drift.typical > precision.drift.usual
    weights = weights_of(diagnosis.graph) if with_weights or pairing.has_updates else {}
    pooled = pooled_weights(diagnosis.graph, precision.rounding)
    deviations, update = blame_step([*weights.values(), *pooled], precision.rounding, diagnosis.exact)
    updated = {"update": update} if update else {}
    results = diagnosis.errors | updated
    skips_update = _skips(pairing.target) != _skips(pairing.golden)
    doubts = [*diagnosis.doubts, *([_SKIPPED] if skips_update else missing_work(diagnosis))]
    differs = any(value.error and value.allowed < float("inf") for value in diagnosis.observations) or any(
        result.error for result in results.values()
    )
    part = Part(
        step=step,
        rank=rank,
        differs=differs,
        coverage=Coverage(sum(not call.is_frame for call in pairing.partner), len(ours), len(theirs)),
        largest_error=max((results[kind].error for kind in ("outputs", "loss") if kind in results), default=0.0),
        results=stated_results(diagnosis, [*weights.values(), *pooled], deviations) | updated,
        target_only=[call.name for call in ours],
        golden_only=[call.name for call in theirs],
    )
    note_changes(part, diagnosis, update_departs=bool(deviations))
    met, hints = exchanges(diagnosis.target, rank), _update_hints(diagnosis)
    found = [
        candidate
        for candidate in _candidates(diagnosis, met)
        if not (skips_update and candidate.cause.phase != "forward")
    ]
    clipped = clipped_norm(pairing.target), clipped_norm(pairing.golden)
    is_explained = any(
        not (candidate.drifted or candidate.is_marginal) for candidate in found if candidate.cause.phase != "optimizer"
    )
    for deviation in deviations:
        cause = explain_update(UpdateCase(deviation, hints, diagnosis.graph.loss_scale, clipped), doubts)
        if deviation.stage == "settings" or not is_explained:
            found.append(Candidate(cause, deviation.stage == "settings", 1.0, is_movement=deviation.stage == "update"))
    findings = Findings(
        part=part,
        candidates=found,
        doubts=[*doubts, *_beyond_bound(diagnosis)],
        sent={exchange: _sent_error(diagnosis, call) for call, exchange in met.items()},
        spoilt=_spoilt(diagnosis) if found and not pairing.target.sees_every_op else set(),
        weights=weights if with_weights else {},
        pooled=pooled if with_weights else [],
        methods=diagnosis.methods,
        notes=_remarks(diagnosis),
        environment=_setup_differences(pairing.target, pairing.golden),
        update_hints=hints,
        skips_update=skips_update,
        quantised=diagnosis.quantisation.schemes(),
    )
    if diagnosis.target.header.isolated:
        _add_isolation(findings, IsolatedRun(diagnosis))
    else:
        findings.layers = estimated_layers(diagnosis)
        findings.errors = step_errors(diagnosis, with_weights)
    findings.candidates = [
        candidate._replace(cause=msgspec.structs.replace(candidate.cause, step=step, rank=rank))
        for candidate in findings.candidates
    ]
    return findings


def _add_isolation(findings: Findings, run: IsolatedRun) -> None:
    known = {id(candidate.cause): candidate for candidate in findings.candidates}
    causes = run.confirm(
        [candidate.cause for candidate in known.values()],
        [candidate.cause for candidate in known.values() if candidate.certain],
    )
    findings.candidates = [known.get(id(cause)) or Candidate(cause, False, run.progress(cause)) for cause in causes]
    findings.layers = isolated_layers(run)
    findings.notes = run.notes + findings.notes
    if run.has_floors:  # the experiment checks the results of a plain run
        findings.doubts = [doubt for doubt in findings.doubts if doubt.reason != BEYOND_BOUND]
    findings.doubts[:0] = run.doubts
    findings.part.differs |= run.differs


_SKIPPED = Doubt(
    "skipped_update",
    "the loss scaler skipped this step's update in one run only, after an overflow, so the runs diverge here",
    "start from a lower scale",
)


def _skips(side: Side) -> bool:
    steps = [call for call in side.dump.calls if call.kind == "optimizer"]
    has_overflow = (
        any(leaf.nonfinite for call in side.dump.calls if call.is_backward for leaf in call.leaves)
        if side.dump.header.loss_scale
        else False
    )
    return has_overflow and all(call.form.skipped for call in steps)


def _beyond_bound(diagnosis: Diagnosis) -> list[Doubt]:
    if diagnosis.unexplained:
        why, remedy = _why_unexplained(diagnosis)
        return [Doubt(BEYOND_BOUND, f"{sentence}, {why}", remedy) for sentence in diagnosis.unexplained[:1]]
    return [
        Doubt(
            BEYOND_BOUND,
            f"the gradient {gradient.leaf.row} differs by {gradient.error:.1e}, which is a fault unless the unrecorded"
            " code there has a non-differentiable point, as max and abs do",
            "record both runs at level mix",
        )
        for gradient in diagnosis.doubtful_gradients[:1]
    ]


def _why_unexplained(diagnosis: Diagnosis) -> tuple[str, str]:
    """The reason, and what would settle it."""
    has_drifted = diagnosis.precision.weight_drift == LARGEST_DRIFT_NOISE
    if has_drifted or any(finding.value.role == "state" for finding, _ in diagnosis.findings):
        return "because the weights have drifted apart", "compare earlier steps"
    if any(value.is_tie for value in diagnosis.observations):
        return "after a near tie was broken differently", "compare on other data, or in higher precision"
    return "but the error grows too gradually to blame one call", GIVE_A_REFERENCE


def _update_hints(diagnosis: Diagnosis) -> list[str]:
    objections = diagnosis.objections.items()
    hints = [candidate.message for call, found in objections if call.kind == "optimizer" for candidate in found]
    clipping = (
        candidate.message
        for call, found in objections
        if call.region == "clip_grad"
        for candidate in found
        if candidate.decisive
    )
    hints += [f"in their clipping, {message}" for message in dict.fromkeys(clipping)][:1]
    ours, theirs = (
        {call.region for call in side.calls} for side in (diagnosis.pairing.target, diagnosis.pairing.golden)
    )
    if "clip_grad" in ours ^ theirs:
        hints.append(f"only {'this' if 'clip_grad' in ours else 'the golden'} run clips its gradients")
    return hints


def _setup_differences(target: Side, golden: Side) -> dict[str, tuple[Any, Any]]:
    ours, theirs = (
        {"dtype": _dtypes(side), **side.dump.environment, **side.dump.environment.get("libraries", {})}
        for side in (target, golden)
    )
    for setup, side in ((ours, target), (theirs, golden)):
        setup.pop("libraries", None)
        if "version" in setup:
            setup["framework"] = f"{side.dump.framework} {setup.pop('version')}"
    return {key: (value, theirs[key]) for key, value in ours.items() if theirs.get(key, value) != value}


def _dtypes(side: Side) -> str:
    compute, weights = side.precision
    return compute if compute == weights else f"{compute} with {weights} weights"


def _candidates(diagnosis: Diagnosis, met: dict[Call, Exchange]) -> list[Candidate]:
    places = {value: place for place, value in enumerate(diagnosis.observations)} if diagnosis.findings else {}
    has_drift = diagnosis.precision.drift.largest > 0
    found = [
        Candidate(
            cause,
            certain,
            places[value] / len(places),
            _delivery(value, met),
            value.role == "state",
            _content(value),
            is_marginal=has_drift and not certain and _is_marginal(value),
        )
        for (value, certain, _), cause in diagnosis.findings
    ]
    # Dumps that do not list each parameter's settings have those of the optimizer as a whole.
    objected = {} if diagnosis.pairing.has_updates else diagnosis.objections
    for call, objections in objected.items():
        if call.kind == "optimizer" and (
            messages := [objection.message for objection in objections if objection.decisive]
        ):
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
                rule="optimizer_setting",
            )
            found = [
                candidate for candidate in found if candidate.cause.phase != "optimizer"
            ]  # the ops of its step only show the effect
            found.append(Candidate(cause, True, 1.0))
    return found


def _is_marginal(value: Observation) -> bool:
    is_near = value.error <= MARGINAL * value.allowed and value.worst_row <= MARGINAL * value.row_allowed
    return value.is_suspect and is_near and value.departure is None and value.role != "state"


def _content(value: Observation) -> Hashable:
    return content_of(value.target) if value.target and value.target.norm and not value.target.nonfinite else None


def _spoilt(diagnosis: Diagnosis) -> set[Hashable]:
    """A cause's own tensor is among them only if the model hands it out: else it may have come from another rank."""
    wrong = [value for value in diagnosis.observations if value.error > diagnosis.precision.rounding]
    blamed = {_content(finding.value) for finding, _ in diagnosis.findings}
    outermost = (call for call in diagnosis.target.calls if (call.forward or call).parent is None)
    handed_out = {content_of(leaf) for call in outermost for leaf in call.tensors("output")}
    return set(map(_content, wrong)) - (blamed - handed_out) - {None}


def _delivery(value: Observation, met: dict[Call, Exchange]) -> Exchange | None:
    if value.role == "output" and value.call in met:
        return met[value.call]
    if value.phase != "backward" or value.target is None:
        return None
    # A custom function may communicate in its backward pass: that record comes just before its own.
    index = value.target.call.index
    return next((exchange for call, exchange in met.items() if 0 < index - call.index <= 3), None)


def _sent_error(diagnosis: Diagnosis, call: Call) -> float:
    if call.in_backward:  # not paired: take the gradients that were being passed on around it
        near = diagnosis.target.calls[max(0, call.index - 8) : call.index + 4]
        leaves = [leaf for record in near if record.is_backward for leaf in record.tensors("input")]
    else:
        leaves = contributions(call)
    return max((value.carried for leaf in leaves if (value := diagnosis.observation(leaf))), default=0.0)


def _remarks(diagnosis: Diagnosis) -> list[str]:
    values, headers = diagnosis.observations, (diagnosis.target.header, diagnosis.golden.header)
    remarks = [
        f"the target has {key} {ours} and the golden run {key} {theirs}: only what both hold was compared"
        for key in ("task", "level")
        for ours, theirs in [[getattr(header, key) for header in headers]]
        if ours != theirs
    ]
    if len({side.has_backward for side in diagnosis.pairing.sides}) > 1:
        remarks.append("only one run has a backward pass, so only the forward pass was compared")
    if any(header.filtered for header in headers):
        remarks.append("the recording left calls out, and only those that it kept were compared")
    matrices = [value for value in values if value.role == "weight" and len(value.leaf.shape) > 1]
    if len(matrices) > 2 and all(matrix.error > 0.5 for matrix in matrices) and diagnosis.findings:
        remarks.append("every weight differs: start both runs from the same checkpoint or the same seed")
    if diagnosis.quantisation and not (headers[0].isolated or diagnosis.findings):
        remarks.append(MAY_HIDE)
    if diagnosis.graph.loss_scale != 1:
        remarks.append(f"the target's gradients were divided by a loss scale of {diagnosis.graph.loss_scale:g}")
    if unreadable := diagnosis.ruler.unreadable:
        name, reason = next(iter(unreadable.items()))
        remarks.append(
            f"{len(unreadable)} tensor files were unreadable, so their statistics were used ({name}: {reason})"
        )
    # Behind a cause, scores may seem to tie only because they are wrong.
    ties = (value for value in values if value.is_tie and (value.inherited <= value.drift or not diagnosis.findings))
    if tie := next(ties, None):
        remarks.append(f"a near tie was broken differently in {tie.call.name}")
    with_padding = (value for value in values if value.difference.rows and value.difference.rows.padding_differs)
    if padded := next((value for value in with_padding if _differs_in_padding(diagnosis, value)), None):
        remarks.append(f"padded positions differ, as in {padded.call.name}, and were left out")
    with_nan = (
        value for value in values if value.leaf.tensor.nonfinite and "nan" in value.leaf.nonfinite and not value.error
    )
    if shared := next((value for value in with_nan if value.allowed < float("inf")), None):
        remarks.append(f"both runs have NaN from {shared.call.name} on; `msprobe overflow_check` finds its origin")
    return remarks


def _differs_in_padding(diagnosis: Diagnosis, value: Observation) -> bool:
    """Whether only its padded positions are beyond its bound. They are also left out where they merely stand out."""
    if not (value.target and value.golden) or value.error > value.allowed:
        return False
    scale = diagnosis.graph.loss_scale if value.phase == "backward" else 1.0
    return estimate(value.target, value.golden, scale).error > max(diagnosis.rounding, value.tolerated)
