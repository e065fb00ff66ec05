"""Join the findings of all steps and ranks into one verdict."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import groupby

from msgspec.structs import replace

from msprobe_core.account import Doubt
from msprobe_core.compare.combine.findings import Candidate, Findings
from msprobe_core.compare.combine.history import DRIFTED_APART, History
from msprobe_core.compare.combine.ranks import own_candidates
from msprobe_core.compare.verdict import Cause, Coverage, Verdict, located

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
        part.departs = findings.departs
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
            for kind in ("loss", "outputs", "gradients", "update", "log_probs")
            if (found := [part.results[kind] for part in parts if kind in part.results])
        },
        parts=parts,
        quantised={path: scheme for findings in everything for path, scheme in findings.quantised.items()},
        layout=next((findings.layout for findings in everything if findings.layout), None),
    )


def _causes(everything: list[Findings], exact: bool) -> list[Cause]:
    """Those of the first step that departs; later steps add only what is certain on its own."""
    causes: list[Cause] = []
    histories: dict[int, History] = defaultdict(partial(History, exact))
    with_weights: set[int] = set()
    has_drifted = has_parted = False
    for _, group in groupby(everything, lambda findings: findings.part.step):
        ranks = list(group)
        if not (causes or has_parted):
            causes = _review(ranks, histories)
        with_weights.update(cause.rank for cause in causes)
        candidates = [
            candidate
            for candidate in own_candidates(ranks)
            if not (candidate.drifted and candidate.cause.rank in with_weights)
            # Outputs that have drifted may be fed back as the next step's inputs.
            and not (has_drifted and candidate.cause.rule == "input_data")
        ]
        causes += _new_causes(candidates, causes, has_parted)
        if any(findings.skips_update for findings in ranks):
            break
        has_drifted |= any(findings.is_beyond_bound for findings in ranks)
        has_parted |= any(doubt.reason == DRIFTED_APART for findings in ranks for doubt in findings.doubts)
        with_weights.update(findings.part.rank for findings in ranks if findings.weights)
    return causes


def _review(ranks: list[Findings], histories: dict[int, History]) -> list[Cause]:
    """The causes that lie before this step. With none, each rank's findings are held to its earlier steps."""
    causes = [cause for now in ranks for cause in histories[now.part.rank].causes_before(now)]
    if not causes:
        for now in ranks:
            histories[now.part.rank].review(now)
    return causes


def _new_causes(candidates: list[Candidate], known: list[Cause], has_parted: bool) -> list[Cause]:
    if not (known or has_parted):
        return [candidate.cause for candidate in candidates]
    blamed = {(cause.rank, cause.module) for cause in known}
    certain = (candidate.cause for candidate in candidates if candidate.certain)
    return [cause for cause in certain if (cause.rank, cause.module) not in blamed]
