"""Join the findings of all steps and ranks into one verdict."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from itertools import groupby

from msgspec.structs import replace

from msprobe_core.account import Doubt
from msprobe_core.compare.blame.updates import blame_between
from msprobe_core.compare.combine.findings import Candidate, Findings
from msprobe_core.compare.rules.explain import explain_update
from msprobe_core.compare.rules.update import UpdateCase
from msprobe_core.compare.verdict import Cause, Coverage, Verdict, located

_DELIVERED_GAIN = 10.0  # a sum over ranks may cancel, and the contributions' errors are estimates
_NOTHING = Doubt("nothing_compared", "the runs have no step in common", "record the same steps in both")


def judge(
    all_findings: Iterable[Findings], notes: list[str], exact: bool = False, doubts: Sequence[Doubt] = ()
) -> Verdict:
    """All but the outcome. `notes` and `doubts` are those that concern no one step and rank."""
    everything = sorted(all_findings, key=lambda findings: (findings.part.step, findings.part.rank))
    causes = _causes(everything, exact)
    parts = [findings.part for findings in everything]
    all_doubts = list(doubts) if doubts or parts else [_NOTHING]
    placed_notes = []
    for findings in everything:
        part = findings.part
        part.departs = any(not candidate.drifted for candidate in findings.candidates)
        all_doubts += [replace(doubt, step=part.step, rank=part.rank) for doubt in findings.doubts]
        placed_notes += [(note, part.step, part.rank) for note in findings.notes]
    return Verdict(
        causes=causes,
        doubts=list(dict.fromkeys(all_doubts)),
        coverage=Coverage(
            sum(part.coverage.paired for part in parts),
            sum(part.coverage.target_only for part in parts),
            sum(part.coverage.golden_only for part in parts),
        ),
        methods=dict(sum((findings.methods for findings in everything), Counter())),
        notes=[*notes, *located(placed_notes, len(parts))],
        environment={key: pair for findings in reversed(everything) for key, pair in findings.environment.items()},
        results={
            kind: max(found, key=lambda result: result.error)
            for kind in ("loss", "outputs", "gradients", "update")
            if (found := [part.results[kind] for part in parts if kind in part.results])
        },
        parts=parts,
        layout=next((findings.layout for findings in everything if findings.layout), None),
    )


def _causes(everything: list[Findings], exact: bool) -> list[Cause]:
    """Those of the first step that departs; later steps add only what is certain on its own."""
    causes: list[Cause] = []
    earlier: dict[int, Findings] = {}
    has_drifted = False
    for _, group in groupby(everything, lambda findings: findings.part.step):
        ranks = list(group)
        if not causes:
            causes += [cause for now in ranks for cause in _update_causes(earlier.get(now.part.rank), now, exact)]
        blamed = {(cause.rank, cause.module) for cause in causes}
        for candidate in _own_causes(ranks):
            cause = candidate.cause
            if (candidate.drifted and cause.rank in earlier) or (has_drifted and cause.rule == "input_data"):
                continue
            if not blamed or (candidate.certain and (cause.rank, cause.module) not in blamed):
                causes.append(cause)
        if any(findings.skips_update for findings in ranks):
            break
        # Outputs that have drifted may be fed back as the next step's inputs.
        has_drifted = has_drifted or any(findings.is_beyond_bound for findings in ranks)
        earlier.update({findings.part.rank: findings for findings in ranks if findings.weights})
    return causes


def _update_causes(before: Findings | None, now: Findings, exact: bool) -> list[Cause]:
    if before is None:
        return []
    deviations = blame_between(before.weights, now.weights, now.part.step - before.part.step, exact)
    causes = [explain_update(UpdateCase(deviation, before.update_hints), before.doubts) for deviation in deviations]
    for cause in causes:
        cause.step, cause.rank = before.part.step, before.part.rank
    return causes


def _own_causes(ranks: list[Findings]) -> list[Candidate]:
    """The candidates of one step that no other rank's contribution explains, the earliest first."""
    sent: dict[object, float] = defaultdict(float)
    for findings in ranks:
        for exchange, error in findings.sent.items():
            sent[exchange] = max(sent[exchange], error)
    candidates = [candidate for findings in ranks for candidate in findings.candidates]
    at_fault = {candidate.cause.rank for candidate in candidates if candidate.exchange is None}
    own = [
        candidate
        for candidate in candidates
        if candidate.exchange is None
        or (
            not (at_fault - {candidate.cause.rank} and sent[candidate.exchange])
            and candidate.cause.output_error > _DELIVERED_GAIN * sent[candidate.exchange]
        )
    ]
    if len(ranks) == 1:
        return own
    own = _not_received(own, ranks) or own
    if any(one.cause.phase != "optimizer" and not one.drifted for one in own):  # gradients are reduced out of sight
        own = [one for one in own if one.certain or one.cause.phase != "optimizer"]
    return sorted(own, key=lambda one: (one.exchange is not None, round(one.progress, 3), -one.cause.output_error))


def _not_received(candidates: list[Candidate], ranks: list[Findings]) -> list[Candidate]:
    """A tensor that another rank's cause has made wrong came from there, even if no record shows how."""
    spoilt = {findings.part.rank: findings.spoilt for findings in ranks}
    anywhere = set().union(*spoilt.values())
    return [
        one for one in candidates if one.certain or one.content not in anywhere or one.content in spoilt[one.cause.rank]
    ]
